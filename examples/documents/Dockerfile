# Built from the repository's root, since bulkheads is installed from there.
FROM python:3.13-slim
COPY . /source
RUN pip install --no-cache-dir /source -r /source/examples/documents/requirements.txt \
    && useradd --uid 1000 app \
    && install -d -o app -m 700 /var/lib/documents
# Both containers run as this one user, since the state directory is closed to others.
USER app
WORKDIR /source/examples/documents
ENV DOCUMENTS_DATA=/var/lib/documents/data DOCUMENTS_STATE_DIR=/var/lib/documents/state
