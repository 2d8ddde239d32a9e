# One image for the server and for sites. Build it from the repository's root.
FROM python:3.14-slim-bookworm
RUN apt-get update && apt-get install --yes --no-install-recommends nginx-light && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml requirements.txt README.md LICENSE /src/
COPY fedunlearn /src/fedunlearn
COPY strategies /src/strategies
COPY clients /src/clients
COPY simulations /src/simulations
RUN pip install --no-cache-dir --constraint /src/requirements.txt /src \
    && useradd --create-home fedunlearn \
    && install -d -o fedunlearn -m 700 /deployment /state
USER fedunlearn
ENTRYPOINT ["fedunlearn"]
