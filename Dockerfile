FROM python:3.13-slim

ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1
WORKDIR /app
COPY pyproject.toml requirements.lock README.md ./
COPY streampca streampca
RUN pip install --constraint requirements.lock '.[service,cluster]'
COPY configs configs

RUN useradd --system --uid 10001 --create-home streampca && install -d -o streampca /data
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000

HEALTHCHECK --interval=30s --timeout=10s --start-period=30s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000, timeout=8); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]

# The container's own address is not loopback, so this refuses to start without STREAMPCA_TOKEN.
CMD ["streampca", "serve", "/data", "--host", "0.0.0.0"]
