# The service, a broker and a simulated plant. There is no default secret, so choose two:
#   export STREAMPCA_TOKEN=$(openssl rand -hex 16) STREAMPCA_MQTT_PASSWORD=$(openssl rand -hex 16)
#   docker compose up --build
# Add `--profile cluster` for a dask scheduler and two workers.
name: streampca

x-streampca: &streampca
  build: .
  init: true
  restart: unless-stopped

x-login: &login
  STREAMPCA_MQTT_USERNAME: streampca
  STREAMPCA_MQTT_PASSWORD: ${STREAMPCA_MQTT_PASSWORD:?choose a password for the broker}

services:
  service:
    <<: *streampca
    command: [streampca, serve, /data, --host, 0.0.0.0, --port, "8000", --config, /app/configs/service.toml]
    environment:
      <<: *login
      STREAMPCA_MQTT_HOST: broker
      STREAMPCA_TOKEN: ${STREAMPCA_TOKEN:?choose a token for the service}
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["models:/data", "./configs:/app/configs:ro"]
    stop_grace_period: 1m # to learn what is in the inboxes
    depends_on: [broker]

  broker:
    image: eclipse-mosquitto:2
    user: mosquitto
    working_dir: /mosquitto/data
    restart: unless-stopped
    environment: *login
    command:
      - sh
      - -ec
      - |
        umask 077
        printf '%s:%s\n' "$$STREAMPCA_MQTT_USERNAME" "$$STREAMPCA_MQTT_PASSWORD" > passwords
        mosquitto_passwd -U passwords
        cat /app/configs/mosquitto.conf > mosquitto.conf
        printf 'listener 1883 0.0.0.0\npassword_file passwords\n' >> mosquitto.conf
        exec mosquitto -c mosquitto.conf
    ports: ["127.0.0.1:1883:1883"]
    volumes: ["broker:/mosquitto/data", "./configs:/app/configs:ro"]

  plant:
    <<: *streampca
    command: [python, -m, streampca.service.plant, --rate, "20"]
    environment:
      <<: *login
      STREAMPCA_MQTT_HOST: broker
    healthcheck: { disable: true }
    depends_on: [broker, service]

  # dask runs whatever code a client sends, and asks for no password. It has a network of its own.
  scheduler:
    <<: *streampca
    profiles: [cluster]
    command: [dask, scheduler, --host, 0.0.0.0, --port, "8786", --no-dashboard, --dashboard-address, "127.0.0.1:0"]
    ports: ["127.0.0.1:8786:8786"]
    networks: [cluster]
    healthcheck: { disable: true }

  worker:
    <<: *streampca
    profiles: [cluster]
    command: [dask, worker, "tcp://scheduler:8786", --nthreads, "1", --no-dashboard, --dashboard-address, "127.0.0.1:0"]
    deploy: { replicas: 2 }
    # Workers read the sources themselves, under the same path as the client.
    volumes: ["${STREAMPCA_DATA:-/srv/streampca}:${STREAMPCA_DATA:-/srv/streampca}:ro"]
    networks: [cluster]
    healthcheck: { disable: true }
    depends_on: [scheduler]

networks:
  cluster:

volumes:
  models:
  broker:
