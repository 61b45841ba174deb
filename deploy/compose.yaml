# A swarm on one machine: three peers, and five trainers in two runs. peer-1 keeps both runs on a volume.
#
#   docker compose up --build                  then open http://localhost:7780
#   docker compose up --scale trainer-int8=3   more trainers
name: averager

x-container: &container
  image: ${IMAGE:-averager}
  pull_policy: never # `secret` builds it, and an image of that name in a registry would be someone else's
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-secret: &secret
  AVERAGER_SECRET_FILE: /secret/secret

x-peer: &peer
  <<: *container
  restart: unless-stopped
  volumes: ["secret:/secret:ro"]
  depends_on:
    secret: { condition: service_completed_successfully }

x-peer-settings: &peer-settings
  <<: *secret
  AVERAGER_JOIN: peer-1,peer-2,peer-3

x-trainer: &trainer
  <<: *container
  entrypoint: [python, /train.py]
  init: true
  healthcheck: { disable: true } # the image's is a peer's
  volumes: ["secret:/secret:ro", "./train.py:/train.py:ro"]
  depends_on:
    peer-1: { condition: service_healthy }
    peer-2: { condition: service_healthy }
    peer-3: { condition: service_healthy }

x-trainer-settings: &trainer-settings
  <<: *secret
  OMP_NUM_THREADS: 1 # they share this machine's cores
  REPORT_EVERY: ${REPORT_EVERY:-100}

services:
  # Stores AVERAGER_SECRET in a volume if it is set, and otherwise makes a secret once.
  secret:
    <<: *container
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args: [BASE_IMAGE, TORCH_INDEX_URL]
    network_mode: none
    environment: [AVERAGER_SECRET]
    volumes: ["secret:/home/averager"] # a new volume takes this folder's owner
    entrypoint:
      - sh
      - -euc
      - |
        umask 077
        printenv AVERAGER_SECRET | grep . >next || cp secret next 2>/dev/null || averager secret >next
        mv next secret

  # Each advertises its name, because a container's address may change when it comes back.
  peer-1:
    <<: *peer
    hostname: peer-1
    environment:
      <<: *peer-settings
      AVERAGER_ADVERTISE: peer-1
      AVERAGER_KEEP: dense,low-rank
      AVERAGER_HTTP: "0.0.0.0:7780"
      AVERAGER_HTTP_ALLOW_HOST: localhost # the peer cannot see that its port is published on loopback only
    ports: ["127.0.0.1:${DASHBOARD_PORT:-7780}:7780"]
    volumes:
      - secret:/secret:ro
      - state:/home/averager # a new volume takes this folder's owner. No other peer may share it.
    stop_grace_period: 60s # a keeper takes up to 30 s to write the steps that it has queued
  peer-2:
    <<: *peer
    hostname: peer-2
    environment: { <<: *peer-settings, AVERAGER_ADVERTISE: peer-2 }
  peer-3:
    <<: *peer
    hostname: peer-3
    environment: { <<: *peer-settings, AVERAGER_ADVERTISE: peer-3 }

  # Dense codecs and dtypes mix freely in one run.
  trainer-fp16:
    <<: *trainer
    environment: { <<: *trainer-settings, PEER: peer-1, RUN: dense, DTYPE: float32, COMPRESSION: fp16 }
  trainer-bf16:
    <<: *trainer
    environment: { <<: *trainer-settings, PEER: peer-2, RUN: dense, DTYPE: bfloat16, COMPRESSION: bf16 }
  trainer-int8:
    <<: *trainer
    environment: { <<: *trainer-settings, PEER: peer-3, RUN: dense, DTYPE: float32, COMPRESSION: int8 }

  # PowerSGD needs a run of its own, in which all have the same rank.
  trainer-powersgd:
    <<: *trainer
    environment: { <<: *trainer-settings, PEER: peer-2, RUN: low-rank, DTYPE: float32, COMPRESSION: "powersgd:4" }
  trainer-powersgd-bf16:
    <<: *trainer
    environment: { <<: *trainer-settings, PEER: peer-3, RUN: low-rank, DTYPE: bfloat16, COMPRESSION: "powersgd:4+bf16" }

volumes:
  secret:
  state:
