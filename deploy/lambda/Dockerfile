# Built from the source folder, by template.yaml.
FROM python:3.11-slim
ARG EXTRAS=lambda
ARG PACKAGES=""
COPY pyproject.toml README.md /opt/source/
COPY batching /opt/source/batching
COPY handlers /opt/source/handlers
COPY gateway /opt/source/gateway
RUN python -m venv /opt/carpool
RUN /opt/carpool/bin/pip install --no-cache-dir "/opt/source[$EXTRAS]" awslambdaric $PACKAGES
COPY deploy/lambda /var/task
ENV HOME=/tmp
WORKDIR /var/task
USER 10001:10001
ENTRYPOINT ["/opt/carpool/bin/python", "-m", "awslambdaric"]
CMD ["app.handler"]
