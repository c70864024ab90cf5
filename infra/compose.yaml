# Prefect on PostgreSQL, a worker, and a Ray cluster. docs/deploying.md has the commands.
# No secret has a default: put the three that are named below in infra/.env.
name: rllib-lite

x-image: &image
  image: rllib-lite
  pull_policy: never
  init: true

x-ray-token: &ray-token
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it in infra/.env to the output of openssl rand -hex 32}

x-ray-node: &ray-node
  <<: *image
  restart: unless-stopped
  environment: *ray-token
  shm_size: 1gb
  volumes: [project:/project]

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env to the output of openssl rand -hex 32}
    volumes: [database:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, prefect]
      interval: 3s
      retries: 20

  prefect:
    <<: *image
    build: {context: .., dockerfile: infra/Dockerfile}
    restart: unless-stopped
    command: prefect server start --host 0.0.0.0
    ports: ["127.0.0.1:4200:4200"]
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${POSTGRES_PASSWORD}@postgres/prefect
      PREFECT_SERVER_API_AUTH_STRING: rllib-lite:${PREFECT_PASSWORD:?set it in infra/.env to the output of openssl rand -hex 32}
      PREFECT_SERVER_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /home/runner/ui
      PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE: 200
      PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL: 1
      PREFECT_SERVER_SERVICES_EVENT_PERSISTER_BATCH_SIZE: 200
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 5s
      retries: 30

  worker:
    <<: *image
    restart: unless-stopped
    # Deploys only once, since deploying again would undo the schedules set in the UI.
    command:
      - sh
      - -c
      - >-
        prefect work-pool create rllib-lite --type process --overwrite &&
        (prefect deployment inspect sweep/sweep > /dev/null ||
        prefect --no-prompt deploy --all --prefect-file /opt/rllib-lite/infra/prefect.yaml) &&
        exec prefect worker start --pool rllib-lite --limit 1
    environment:
      <<: *ray-token
      PREFECT_API_URL: http://prefect:4200/api
      PREFECT_API_AUTH_STRING: rllib-lite:${PREFECT_PASSWORD}
      RLLIB_LITE_PROJECT: /project
      RLLIB_LITE_RAY_ADDRESS: ray://ray-head:10001
    volumes: [project:/project]
    depends_on:
      prefect: {condition: service_healthy}
      ray-head: {condition: service_healthy}

  ray-head:
    <<: *ray-node
    command: ray start --head --block --port 6379 --num-cpus 0 --include-dashboard false --ray-client-server-port 10001
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('ray-head', 10001))"]
      interval: 5s
      retries: 30

  ray-worker:
    <<: *ray-node
    command: ray start --block --address ray-head:6379
    scale: 2
    depends_on:
      ray-head: {condition: service_healthy}

  ray-gpu-worker:
    <<: *ray-node
    profiles: [gpu]
    command: ray start --block --address ray-head:6379
    depends_on:
      ray-head: {condition: service_healthy}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  database:
  project:
