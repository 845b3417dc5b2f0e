# The control centre: a coordinator, and Mosquitto with mutual TLS. PQD_HOST is the name that sites connect to.
#   PQD_HOST=pqd.example.org docker compose -f deploy/compose.yaml up -d
name: pqd

x-locked: &locked
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local

x-pqd: &pqd
  <<: *locked
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  init: true
  tmpfs: [/tmp]
  volumes:
    - state:/var/lib/pqd
    - broker:/var/lib/pqd-broker

services:
  broker-config:
    <<: *pqd
    command: [pqd-coordinator, broker-config, /var/lib/pqd-broker, --host, "${PQD_HOST:?the name that sites will use}", --host, mosquitto]
    network_mode: none

  mosquitto:
    <<: *locked
    image: eclipse-mosquitto:2.1-alpine
    user: "1883:1883"
    entrypoint: [sh, /var/lib/pqd-broker/start.sh]
    tmpfs: [/tmp]
    volumes:
      - broker:/var/lib/pqd-broker:ro
    ports: ["8883:8883"]
    ulimits:
      nofile: 8192
    restart: unless-stopped
    depends_on:
      broker-config:
        condition: service_completed_successfully

  coordinator:
    <<: *pqd
    command: [pqd-coordinator, serve, --broker, "mqtts://mosquitto:8883", --http, "0.0.0.0:8700"]
    ports: ["127.0.0.1:8700:8700"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8700/healthz', timeout=5)"]
      start_period: 60s
    restart: unless-stopped
    depends_on: [mosquitto]

volumes:
  state:
  broker:
