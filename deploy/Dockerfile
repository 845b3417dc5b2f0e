# From the repository's root:
#   docker build -f deploy/Dockerfile -t pqd .
FROM python:3.14-slim-trixie
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PQD_HOME=/var/lib/pqd
# 1883 is Mosquitto's group in its own image, which reads the broker's directory.
RUN useradd --uid 10001 --no-log-init --home-dir /var/lib/pqd pqd \
    && install -d -o pqd -g pqd -m 700 /var/lib/pqd \
    && install -d -o pqd -g 1883 -m 2750 /var/lib/pqd-broker
WORKDIR /var/lib/pqd
RUN --mount=target=/source pip install /source
USER 10001
CMD ["pqd-coordinator", "serve", "--http", "0.0.0.0:8700"]
