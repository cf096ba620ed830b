name: siyuan

services:
  siyuan:
    image: b3log/siyuan:v3.7.3
    command: ["serve", "--workspace=/siyuan/workspace", "--port=6806"]
    environment:
      TZ: ${TZ:?set TZ in .env}
      SIYUAN_ACCESS_AUTH_CODE: ${SIYUAN_ACCESS_AUTH_CODE:?set SIYUAN_ACCESS_AUTH_CODE in .env}
    volumes:
      - workspace:/siyuan/workspace
    ports:
      - "127.0.0.1:6806:6806"
    restart: unless-stopped

  mcp:
    build:
      context: ../..
      dockerfile: docs/deploy/Dockerfile
      args:
        PDF: ${PDF:-0}
    env_file: .env
    environment:
      TZ: ${TZ:?set TZ in .env}
      MCP_API_KEY: ${MCP_API_KEY:?set MCP_API_KEY in .env}
      SIYUAN_URL: http://siyuan:6806
      # The server has no use for SiYuan's password.
      SIYUAN_ACCESS_AUTH_CODE: ""
    ports:
      - "127.0.0.1:8000:8000"
    depends_on:
      - siyuan
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    # Longer than SIYUAN_TIMEOUT, so that a write in flight can finish.
    stop_grace_period: 60s
    restart: unless-stopped

volumes:
  workspace:
