# Three standalone peers, which each keep a copy of one run. docs/deployment.md has the steps to apply it.
apiVersion: v1
kind: Service
metadata:
  name: averager
spec:
  clusterIP: None # peers dial each other by name, never through a balancer
  publishNotReadyAddresses: true # the leader dials a newcomer back at once, before its first probe
  selector: { app.kubernetes.io/name: averager }
  ports:
    - { name: grpc, port: 7700 }
    - { name: http, port: 7780 }
---
apiVersion: apps/v1
kind: StatefulSet # not a Deployment, whose rolling update would start a second keeper on a volume that is locked
metadata:
  name: averager
spec:
  serviceName: averager
  replicas: 3
  podManagementPolicy: Parallel # start order never matters
  selector:
    matchLabels: { app.kubernetes.io/name: averager }
  template:
    metadata:
      labels: { app.kubernetes.io/name: averager }
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60 # a keeper takes up to 30 s to write the steps that it has queued
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001 # lets the image's user write to the volume
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: peer
          image: YOUR-IMAGE # built from deploy/Dockerfile, and pushed where the cluster can pull it
          env:
            - name: POD
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
            - name: NAMESPACE
              valueFrom: { fieldRef: { fieldPath: metadata.namespace } }
            - { name: AVERAGER_LISTEN, value: "0.0.0.0:7700" }
            - { name: AVERAGER_ADVERTISE, value: "$(POD).averager.$(NAMESPACE).svc" }
            - { name: AVERAGER_JOIN, value: "averager-0.averager,averager-1.averager,averager-2.averager" }
            - { name: AVERAGER_HTTP, value: "0.0.0.0:7780" }
            - { name: AVERAGER_LOG_FORMAT, value: json }
            - { name: AVERAGER_KEEP, value: my-run } # the name that the trainers give to Averager()
            # This, the memory request and the volume suit a replica of up to 500 MB.
            - { name: AVERAGER_MEMORY, value: 700MB }
            - { name: AVERAGER_STATE_DIR, value: /var/lib/averager }
            - { name: AVERAGER_SECRET_FILE, value: /etc/averager/secret }
          ports:
            - { name: grpc, containerPort: 7700 }
            - { name: http, containerPort: 7780 }
          # Over HTTP, because the kubelet has no certificate for the gRPC port.
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 90
          readinessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: { cpu: 500m, memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: secret, mountPath: /etc/averager, readOnly: true }
            - { name: state, mountPath: /var/lib/averager }
      volumes:
        - name: secret
          secret: { secretName: averager }
  volumeClaimTemplates:
    - metadata: { name: state }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 6Gi }
