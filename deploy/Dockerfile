# From the repository's root:  docker build --file deploy/Dockerfile --tag averager .

# Any Debian-like image with Python 3.11 or newer.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /opt/averager
ENV PATH=/opt/averager/bin:$PATH

# On x86-64, pip's default torch brings several GB of CUDA, which a peer never uses. Name an index of CPU builds here.
ARG TORCH_INDEX_URL=
RUN pip install --quiet --no-compile ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch \
    && cd /opt/averager/lib/python3*/site-packages/torch \
    && rm -rf include test

COPY . /source
# Importing compiles only the modules in use, which starts as fast as compiling them all and takes far less room.
RUN pip install --quiet --no-compile /source \
    && python -c "import averager.cli.status_command, averager.cli.serve_command, averager_client, torch._dynamo"

FROM ${BASE_IMAGE}
RUN useradd --uid 10001 --create-home averager
COPY --from=build /opt/averager /opt/averager
ENV PATH=/opt/averager/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    AVERAGER_LISTEN=0.0.0.0:7700 \
    AVERAGER_HTTP=127.0.0.1:7780
# A number, because Kubernetes cannot tell from a name that it is not root.
USER 10001
WORKDIR /home/averager
EXPOSE 7700 7780
HEALTHCHECK --interval=10s --timeout=10s --start-period=5m CMD ["python", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', 7780); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["averager"]
CMD ["serve"]
