x-service: &service
  build:
    context: ../..
    dockerfile: examples/documents/Dockerfile
  init: true
  restart: unless-stopped
  volumes:
    - state:/var/lib/documents

services:
  worker:
    <<: *service
    command: [bulkheads, run, --state-dir, /var/lib/documents/state]
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, bulkheads, health, --state-dir, /var/lib/documents/state]
      interval: 30s

  web:
    <<: *service
    command: [uvicorn, "app:app", --host, 0.0.0.0, --workers, "4"]
    ports:
      - 127.0.0.1:8000:8000

volumes:
  state:
