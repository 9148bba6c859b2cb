FROM tools
COPY notes.txt /renamed
COPY notes.txt /srv
COPY *.txt src/*.sh /new/deep/
COPY ["with space/é.txt", "/other space/"]
COPY src /srv/
COPY --chown=app:extra --chmod=640 notes.txt /owned/by/app
COPY --chown=1234 src/lib /numbered
COPY --chmod=700 src/lib /private/
COPY link-to-notes /followed
COPY logs /logs
COPY notes.txt /bin/cat
ADD archives/gzip archives/xz archives/zstd /unpacked/
ADD archives/bzip2 /srv
ADD archives/plain /
ADD archives/not-a-tar.gz notes.txt /kept/
COPY archives/gzip /kept/still-packed
