# From the repository's root: docker build --file deploy/Dockerfile --tag healthmon:0.1.0 .
FROM python:3.11-slim AS build
WORKDIR /src
RUN python -m venv /opt/healthmon
COPY requirements.txt .
RUN /opt/healthmon/bin/pip install --no-cache-dir --requirement requirements.txt
COPY . .
RUN /opt/healthmon/bin/pip install --no-cache-dir --no-deps .

FROM python:3.11-slim
RUN useradd --uid 10001 --user-group --create-home --home-dir /var/lib/healthmon healthmon \
    && mkdir /etc/healthmon
COPY --from=build /opt/healthmon /opt/healthmon
ENV PATH=/opt/healthmon/bin:$PATH PYTHONUNBUFFERED=1
# Numeric, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
# Every command finds healthmon.yaml here, so `docker exec ... healthmon ack` needs no option.
WORKDIR /etc/healthmon
VOLUME /var/lib/healthmon
EXPOSE 9750
HEALTHCHECK --start-period=30s \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:9750/healthz', timeout=5)"]
ENTRYPOINT ["healthmon"]
CMD ["serve"]
