# Build from the repository's root: docker build -f deploy/Dockerfile -t shardkv .

FROM debian:bookworm-slim AS runtime
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3 \
    && rm -rf /var/lib/apt/lists/*

FROM runtime AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates gcc libc6-dev python3-dev python3-venv
COPY . /src
RUN python3 -m venv /usr/local/lib/shardkv \
    && /usr/local/lib/shardkv/bin/pip install --no-cache-dir /src \
    && /usr/local/lib/shardkv/bin/shardkv --version | grep -F '(compiled)'

FROM runtime
COPY --from=build /usr/local/lib/shardkv /usr/local/lib/shardkv
RUN ln -s /usr/local/lib/shardkv/bin/shardkv /usr/local/bin/shardkv \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /data shardkv \
    && install -d -o shardkv -g shardkv -m 700 /data
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 6379
# /healthz needs no password, and fails while loading or while a worker is down.
HEALTHCHECK --interval=5s --timeout=5s --start-period=10m --retries=3 \
    CMD ["python3", "-IS", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 9121); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]
# Flags that follow override these.
ENTRYPOINT ["shardkv", "--dir", "/data", "--bind", "*", "-::*", "--metrics-port", "9121"]
