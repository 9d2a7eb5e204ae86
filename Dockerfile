# The CPU image. For CUDA: docker build --build-arg TORCH_BUILD=cu130 .
# To include TemplateFlow atlases: docker build --build-arg ATLASES="Schaefer200 Schaefer400" .
ARG BASE_IMAGE=debian:bookworm-slim
ARG ATLASES=""

FROM ${BASE_IMAGE} AS python
# Debian packages are unpinned to receive security updates; constraints.txt pins Python packages.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libgomp1 python3 python3-venv \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb

FROM python AS build
ARG TORCH_BUILD=cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/${TORCH_BUILD}
ARG PIP_CERT
ARG PIP_FIND_LINKS
ENV PATH=/opt/connectomap/bin:$PATH
WORKDIR /source
COPY constraints.txt ./
# hadolint ignore=DL3013
RUN python3 -m venv /opt/connectomap \
    && pip install --no-cache-dir --constraint constraints.txt \
        ${TORCH_INDEX:+--extra-index-url=$TORCH_INDEX} torch \
    && rm -r /opt/connectomap/lib/python3*/site-packages/torch/include
# The dependencies have a separate layer, which a change to the source does not rebuild.
COPY pyproject.toml ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > requirements.txt \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt
COPY README.md LICENSE ./
COPY bids_app bids_app
COPY boilerplate boilerplate
RUN pip install --no-cache-dir --no-deps .

FROM python AS runtime
ARG VERSION
ARG REVISION
# The licenses are those of the code, then of the atlases and templates: see docs/atlases.md.
LABEL org.opencontainers.image.title="connectomap" \
      org.opencontainers.image.description="A BIDS App from MRI to connectomes, models and reports" \
      org.opencontainers.image.licenses="Apache-2.0 AND BSD-3-Clause AND LicenseRef-FreeSurfer AND LicenseRef-MNI-ICBM152 AND LicenseRef-FSL-NonCommercial AND LicenseRef-AAL2" \
      org.opencontainers.image.version=$VERSION \
      org.opencontainers.image.revision=$REVISION
COPY --from=build /opt/connectomap /opt/connectomap
RUN useradd --create-home --uid 1000 connectomap
USER 1000
# Singularity shares the user's home, whose packages must not shadow ours. Python takes the first
# of TEMP and TMP that it may write to, and /tmp is not one under a read-only root.
ENV PATH=/opt/connectomap/bin:$PATH PYTHONNOUSERSITE=1 TEMP=/tmp TMP=/dev/shm
ENTRYPOINT ["/opt/connectomap/bin/connectomap"]

FROM runtime AS runtime-with-atlases
ARG ATLASES
ENV TEMPLATEFLOW_HOME=/opt/templateflow
USER 0
# hadolint ignore=SC2086
RUN if [ -n "$ATLASES" ]; then connectomap-fetch $ATLASES; fi
USER 1000

# TEMPLATEFLOW_HOME is read-only in the image, so it is set only if it contains atlases.
# hadolint ignore=DL3006
FROM runtime${ATLASES:+-with-atlases}
