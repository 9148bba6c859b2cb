FROM tasks
RUN useradd --uid 1000 web && install -d -o web /srv/site && echo hello > /srv/site/index.html
USER web
WORKDIR /srv/site
CMD ["tail", "-f", "/dev/null"]
