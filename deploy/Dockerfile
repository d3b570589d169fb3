# From the repository's root: docker build -f deploy/Dockerfile -t argocd-ballast:VERSION .
ARG PYTHON_IMAGE=python:3.11-slim

FROM ${PYTHON_IMAGE} AS build
WORKDIR /source
COPY pyproject.toml requirements.lock README.md ./
COPY controller controller
RUN python -m venv --without-pip /opt/ballast
# pip also compiles the bytecode, which a read-only root could not keep.
RUN python -m pip --python /opt/ballast/bin/python install --no-cache-dir --constraint requirements.lock .

FROM ${PYTHON_IMAGE}
COPY --from=build /opt/ballast /opt/ballast
# The user has no entry in /etc/passwd, and the Kubernetes client needs a home to be imported.
ENV PATH=/opt/ballast/bin:$PATH HOME=/
# In a large fleet, each decision's large buffers would leave ever more holes in glibc's heap. With
# these settings such buffers never make the heap grow, and its spare room serves the frequent ones.
ENV MALLOC_MMAP_THRESHOLD_=65536 MALLOC_TOP_PAD_=4000000 MALLOC_TRIM_THRESHOLD_=16000000
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["ballast"]
CMD ["run", "--listen=:8080"]
