# For CUDA: docker build --build-arg TORCH=cu130 -t fedcond .
FROM python:3.11-slim

ARG TORCH=cpu
ARG EXTRAS=embeddings,ensemble

ENV PATH=/opt/fedcond/bin:$PATH \
    PIP_NO_CACHE_DIR=1 \
    FLWR_TELEMETRY_ENABLED=0 \
    FLWR_DISABLE_UPDATE_CHECK=1 \
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION=1 \
    RAY_USAGE_STATS_ENABLED=0

# uv knows where each build of PyTorch is kept.
# hadolint ignore=DL3013
RUN python -m venv /opt/fedcond \
    && pip install uv \
    && uv pip install --no-cache --python /opt/fedcond --torch-backend "${TORCH}" torch torchvision

COPY . /opt/source
# hadolint ignore=DL3013
RUN pip install "/opt/source[${EXTRAS}]"

RUN useradd --uid 1000 --no-create-home fedcond \
    && install -d -o fedcond /work
USER 1000
# Compose may run this as another user, who owns the mounted folder but has no account here.
ENV HOME=/work USER=fedcond
WORKDIR /work

EXPOSE 9092
CMD ["fedcond", "--help"]
