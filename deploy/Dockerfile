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
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["ballast"]
CMD ["run", "--listen=:8080"]
