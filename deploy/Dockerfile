# From the repository's root:  docker build --file deploy/Dockerfile --tag tailrace .
# torch's wheel brings the CUDA libraries, so a node needs only its NVIDIA driver.
FROM python:3.11-slim

# Triton builds its launchers with gcc, and KubeRay probes its pods with wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

COPY . /src
# ray[default] has the job server that KubeRay submits to. Keep its version that of rayjob.yaml.
RUN pip install --no-cache-dir --constraint /src/constraints.txt \
    "/src[gpu]" "ray[default]==2.61.0" \
    && rm -rf /src

RUN useradd --create-home --uid 1000 tailrace
USER 1000
WORKDIR /home/tailrace

# Without these, Ray asks metadata addresses which cloud it is on, and reports that it has started.
RUN echo '{}' > ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=off

CMD ["tailrace", "--help"]
