# The server on AWS's Neuron image, for Docker, Kubernetes and SageMaker. docs/deployment.md is the manual.
ARG BACKEND=neuron-native
ARG NATIVE_IMAGE=public.ecr.aws/neuron/torch-neuronx:2.14.0-neuronx-py314-sdk2.33.0-ubuntu26.04
ARG NXD_IMAGE=public.ecr.aws/neuron/pytorch-inference-neuronx:2.9.0-neuronx-py312-sdk2.31.1-ubuntu24.04

FROM ${NATIVE_IMAGE} AS neuron-native

FROM ${NXD_IMAGE} AS neuron

FROM ${BACKEND} AS installed
WORKDIR /build

# AWS's images hold PyTorch's CUDA build. Swap it for the CPU build of the same version, along with
# torchvision and torchaudio, whose builds must match it.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN python -m pip list --format=freeze > installed.txt \
    && sed -nE 's/^(torch|torchvision|torchaudio)==([^+]+).*/\1==\2+cpu/p' installed.txt > cpu.txt \
    && sed -nE '/^(nvidia[-_]|cuda[-_]|triton==)/p' installed.txt > cuda.txt \
    && python -m pip uninstall --yes --requirement cuda.txt --requirement cpu.txt \
    && PIP_CONSTRAINT='' python -m pip install --no-cache-dir --no-deps --index-url "${TORCH_INDEX}" --requirement cpu.txt

# With no index of AWS's, pip cannot replace the image's SDK: it fails if that does not suit the back end.
ARG BACKEND
COPY pyproject.toml README.md LICENSE ./
COPY src src
RUN PIP_CONSTRAINT='' python -m pip install --no-cache-dir --constraint cpu.txt ".[${BACKEND}]" \
    && qwen25-omni serve --help \
    && rm -r /build

# Deleted files stay in a base image's layers, so only a copy is smaller. It inherits no settings either.
FROM scratch
COPY --from=installed / /
# Python is in /usr/local on the native image, and in /opt/conda on the other.
ENV PATH=/opt/conda/bin:/opt/aws/neuron/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    LD_LIBRARY_PATH=/opt/aws/neuron/lib:/opt/amazon/efa/lib:/usr/local/lib:/lib/x86_64-linux-gnu:/opt/conda/lib \
    LANG=C.UTF-8 \
    PYTHONUNBUFFERED=1

# SageMaker fixes the port and the folder, expects root, and kills 30 s after SIGTERM.
# On this host, the server starts only with QWEN25_OMNI_API_KEY or QWEN25_OMNI_ALLOW_ANONYMOUS.
ENV QWEN25_OMNI_COMPILED=/opt/ml/model/compiled \
    QWEN25_OMNI_WEIGHTS=/opt/ml/model/weights \
    QWEN25_OMNI_HOST=0.0.0.0 \
    QWEN25_OMNI_PORT=8080 \
    QWEN25_OMNI_DRAIN_SECONDS=20
EXPOSE 8080
HEALTHCHECK --start-period=30m CMD ["curl", "--fail", "--silent", "http://127.0.0.1:8080/health"]
ENTRYPOINT ["qwen25-omni"]
CMD ["serve"]
