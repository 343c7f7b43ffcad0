# The server. NOT BUILT: these commands have only been tried one by one, outside a container.
#
#   docker build -t netkiln .
#   docker run --rm -p 127.0.0.1:8000-8002:8000-8002 -v "$PWD/models:/models:ro" netkiln

FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY src src
RUN python -m venv /opt/netkiln && /opt/netkiln/bin/pip install --no-cache-dir '.[serve]'

FROM python:3.11-slim
COPY --from=build /opt/netkiln /opt/netkiln
RUN useradd --uid 10001 --create-home netkiln && install -d -o netkiln /var/cache/netkiln
ENV PATH=/opt/netkiln/bin:$PATH NETKILN_CACHE_DIR=/var/cache/netkiln
# By number, so that Kubernetes can tell that it is not root.
USER 10001
EXPOSE 8000 8001 8002
HEALTHCHECK --start-period=5m CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1:8000'); c.request('GET', '/v2/health/ready'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["netkiln", "serve", "--host", "0.0.0.0"]
CMD ["--model-repository", "/models"]
