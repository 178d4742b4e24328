# NVIDIA's image brings TensorRT, its Python bindings, trtexec and a C++ compiler.
ARG TENSORRT_IMAGE=nvcr.io/nvidia/tensorrt:25.10-py3
FROM ${TENSORRT_IMAGE}

COPY . /opt/bertfuse
RUN python3 -m pip install --no-cache-dir /opt/bertfuse

WORKDIR /workspace
ENTRYPOINT ["bertfuse"]
CMD ["--help"]
