# Build from the repository's root: docker build -f docs/deploy/Dockerfile -t siyuan-mcp .
FROM python:3.12-slim-bookworm

# 1 adds PDF export.
ARG PDF=0
RUN if [ "$PDF" = 1 ]; then \
      apt-get update \
      && apt-get install -y --no-install-recommends \
        libpango-1.0-0 libpangoft2-1.0-0 libharfbuzz-subset0 \
        fonts-noto-core fonts-noto-mono fonts-noto-cjk fonts-noto-color-emoji \
      && rm -rf /var/lib/apt/lists/*; \
    fi

COPY pyproject.toml README.md LICENSE siyuan_mcp.py /src/
RUN if [ "$PDF" = 1 ]; then extra="[pdf]"; else extra=""; fi \
    && pip install --no-cache-dir "/src$extra"

ARG GIT_COMMIT=""
# The font cache is all that is ever written, so the root file system can be read-only.
ENV TRANSPORT=http HOST=0.0.0.0 PORT=8000 GIT_COMMIT=$GIT_COMMIT XDG_CACHE_HOME=/tmp
USER 10001:10001
EXPOSE 8000

# http.client, unlike urllib, ignores the proxy variables that Docker may pass in.
HEALTHCHECK --interval=30s --timeout=10s --start-period=5s \
    CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['PORT'])); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]

ENTRYPOINT ["siyuan-mcp"]
