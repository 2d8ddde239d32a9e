# A server and two sites on one machine, for trying a deployment out. Put north.csv and south.csv in ./data.
#
#   docker compose run --rm server deploy init --out /deployment --host server --site north --site south
#   docker compose up
#   docker compose exec server fedunlearn forget /deployment/run --client south
#
# A site sees its own bundle and its own rows, and nothing else. `subpath` needs Docker Engine 26.
x-program: &program
  build: { context: ../.., dockerfile: examples/deployment/Dockerfile }
  init: true
  restart: unless-stopped
  ulimits: { core: 0 }

services:
  server:
    <<: *program
    command: deploy server /deployment
    volumes: ["deployment:/deployment"]
    ports: ["127.0.0.1:8470:8470"]

  north:
    <<: *program
    command: deploy site /bundle --data /rows.csv --state /state
    volumes:
      - { type: volume, source: deployment, target: /bundle, read_only: true, volume: { subpath: bundles/north } }
      - ./data/north.csv:/rows.csv:ro
      - north:/state

  south:
    <<: *program
    command: deploy site /bundle --data /rows.csv --state /state
    volumes:
      - { type: volume, source: deployment, target: /bundle, read_only: true, volume: { subpath: bundles/south } }
      - ./data/south.csv:/rows.csv:ro
      - south:/state

volumes:
  deployment:
  north:
  south:
