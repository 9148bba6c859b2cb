FROM tasks
RUN groupadd --gid 1000 team && useradd --uid 1000 --gid team dev
RUN mkdir -p /data/shared && chown dev:team /data/shared && chmod 2770 /data/shared
RUN echo 'one\ntwo' > /data/shared/notes && ln /data/shared/notes /data/link && ln -s shared/notes /data/symlink
WORKDIR /data
