"""Dockerfiles. `sources.py` has their context, their other bases, and what their URLs serve."""

from pathlib import Path

from .case import Build
from .sources import CHECKSUM, GIT, RECORD, WEB

TASKS = Path(__file__).parent / "tasks"
TREE = (
    "cd /out; find . -mindepth 1 -printf '%p %y %m %U:%G %l\\n' | sort; find . -type f | sort | xargs -r cat"
)
AWAIT = "for try in $(seq 300); do test -s /tmp/ran && break; sleep 0.2; done; cat /tmp/ran"


def native(*arguments, **options):
    return Build(*arguments, by_sdk=False, **options)


REPORTED = Build(
    "reported",
    r"""ENV PATH=/opt/v/bin:$PATH
RUN useradd -u 1000 app && mkdir -p /opt/v/bin && ln -s /bin/echo /opt/v/bin/python3 && echo 'a\nb' > /f
USER app
COPY a.txt /tests/""",
    "python3 of the venv; cat /f; id; pwd; stat -c %U /tests /tests/*; command -v sudo || id user",
)

INSTRUCTIONS = [
    Build("RUN's shell", "RUN echo $0 $(id -u) $(pwd) $HOME $(umask) [$USER] {a,b} >/out", "cat /out"),
    Build("RUN's exec form", 'RUN ["touch", "/tmp/$a b"]', "ls /tmp"),
    Build("RUN reads no profile", "RUN echo A=1 >>/etc/profile\nRUN echo [$A] >/out", "cat /out"),
    Build("RUN that fails", "RUN false", "true"),
    Build("RUN's daemon ends", "RUN sleep 999 & echo a >/out", "cat /out; pgrep -xfc 'sleep 999'"),
    Build(
        "RUN's name files",
        "RUN echo 192.0.2.1 a >>/etc/hosts; echo x >/etc/hostname",
        "grep -c 192 /etc/hosts; cat /etc/hostname",
    ),
    Build("RUN's documents", "RUN <<E\necho 'a\\tb' >/a\nE\nRUN cat <<E >/b\nsource $HOME\nE", "cat /a /b"),
    Build("RUN's script", "RUN <<E\n#!/usr/bin/perl\nopen F, '>/out'; print F 6 * 7\nE", "cat /out; ls /tmp"),
    Build(
        "SHELL is bash",
        'SHELL ["/bin/bash", "-c"]\nRUN source /etc/os-release; echo $ID >/a\nRUN mkdir -p /out/{b,c}',
        "cat /a; ls /out",
    ),
    Build(
        "SHELL shows only in a failure",
        'SHELL ["/bin/bash", "-c"]\nRUN cp /etc/{issue,group} /opt',
        "ls /opt",
    ),
    Build(
        "ENV", 'ENV A=1 B="two words"\nENV A=2 C=$A D=${E:-e} F=$HOME/f\nENV G g h', "echo $A,$B,$C,$D,$F,$G"
    ),
    Build(
        "ENV's PATH for a user",
        "ENV PATH=/a:$PATH:/z\nUSER nobody\nRUN echo $PATH >/tmp/p",
        "cat /tmp/p; echo $PATH",
    ),
    Build("ARG", "ARG A=1\nARG TARGETARCH\nENV B=$A\nRUN echo $A $B $TARGETARCH >/out", "cat /out"),
    Build(
        "ARG before FROM",
        "ARG V\nRUN echo $V >/out",
        "cat /out",
        base="$BASE",
        preamble="ARG BASE=tasks\nARG V=3\n",
    ),
    Build("ARG after ENV", "ENV A=env\nARG A=arg\nRUN echo $A >/out", "cat /out"),
    native(
        "ARG is not kept",
        "ENV A=env\nARG A B=b\nRUN echo $A $B >/out",
        "cat /out; echo $A [$B]",
        flags=("--build-arg=A=given",),
    ),
    Build("WORKDIR", "WORKDIR /a\nWORKDIR b/../c\nRUN pwd >here", "pwd; cat here; stat -c '%U %a' /a/c"),
    Build("WORKDIR as a user", "USER daemon\nWORKDIR /a/b", "pwd; id; stat -c %U /a /a/b"),
    Build("USER by number", "USER 1234:5678\nRUN id >/tmp/id; echo $HOME >>/tmp/id", "cat /tmp/id; id; pwd"),
    Build("USER that is missing", "USER ghost\nRUN true", "true"),
    Build(
        "USER that is called user",
        "RUN useradd -m user\nUSER user\nWORKDIR /a",
        "id; command -v sudo; ls /etc/sudoers.d",
    ),
    Build(
        "COPY's forms",
        "COPY a.txt /out/b\nCOPY *.txt /out/all/\nCOPY src /out/src\nWORKDIR /out\nCOPY a.txt .",
        TREE,
    ),
    Build(
        "COPY's owner and mode",
        "COPY --chown=daemon:7 --chmod=750 src /out/a\nCOPY --chown=99 a.txt /out/b/",
        TREE,
    ),
    Build(
        "COPY over a link",
        "COPY a.txt /bin/\nCOPY src /lib/",
        "readlink /bin /lib; ls /usr/bin/a.txt /usr/lib/run.sh",
    ),
    Build("COPY's document", "ARG A=1\nCOPY <<E /out/f\n$A $(b)\nE", TREE),
    Build("ADD of a file", "ADD a.txt /out/", TREE),
    Build(
        "what has no effect",
        "LABEL a=b\nEXPOSE 80\nSTOPSIGNAL SIGINT\nHEALTHCHECK NONE\nRUN echo a >/out",
        "cat /out",
    ),
    native("VOLUME", 'VOLUME /a ["/b"]\nVOLUME ["/c"]\nRUN mkdir /c', "stat -c '%n %a %U' /a /c"),
    native("ADD of archives", "ADD files.tar.gz /out/", TREE),
    native(
        "ADD of a URL",
        f"ADD {WEB}/a.txt {WEB}/files.tar.gz /out/\n"
        f"ADD --chmod=644 --checksum={CHECKSUM} {WEB}/a.txt?b /out/c",
        TREE + " | md5sum; stat -c %Y a.txt",
    ),
    native("ADD with a wrong checksum", f"ADD --checksum={CHECKSUM} {WEB}/b.txt /", "true"),
    native("ADD of a repository", f"ADD {GIT} /out/all\nADD {GIT}#main:src /out/part", TREE),
    native(
        "ADD keeps .git",
        f"ADD --keep-git-dir=true {GIT}#main /r",
        "cd /r; git log --format=%s; git status -s",
    ),
    native(
        "COPY from a stage",
        "RUN mkdir -p /a/b; echo c >/a/b/c; chown 5 /a/b\nFROM tasks\nCOPY --from=0 /a /out",
        TREE,
    ),
    native(
        "a bind mount",
        "RUN --mount=target=/m/all --mount=type=bind,source=a.txt,target=/tmp/f "
        "(ls /m/all; cat /tmp/f; touch /m/all/x) >/out 2>&1; true",
        "cat /out; ls /m /tmp",
    ),
    native(
        "a bind mount of a stage",
        "RUN mkdir /a; echo b >/a/b\nFROM tasks\n"
        "RUN --mount=from=first,source=/a,target=/opt,rw echo c >>/opt/b; cp /opt/b /out",
        "cat /out; ls /opt",
        base="tasks AS first",
    ),
    native(
        "a tmpfs",
        "RUN --mount=type=tmpfs,target=/t,size=1m touch /t/a; df --output=fstype,size /t >/out",
        "cat /out; ls /t",
    ),
    native(
        "a secret",
        "RUN --mount=type=secret,id=a --mount=type=secret,id=a,target=/s,uid=5,mode=0440 "
        "--mount=type=secret,id=absent (cat /run/secrets/* /s; stat -c '%a %u' /run/secrets/a /s) >/out",
        "cat /out; ls /s /run/secrets/a",
        flags=("--secret=id=a,src=b.txt",),
    ),
    native(
        "a cache",
        "RUN --mount=type=cache,target=/var/cache/a,id=c,uid=5 echo a >/var/cache/a/f\n"
        "RUN --mount=type=cache,target=/opt,id=c,uid=5 (cat /opt/f; stat -c '%u %a' /opt) >/out",
        "cat /out; ls /var/cache/a /opt",
    ),
    native("no network", f"RUN --network=none curl -sm 9 {WEB}/a.txt || echo none >/out", "cat /out"),
    native(
        "ONBUILD of a stage",
        "ONBUILD COPY a.txt /out/\nONBUILD RUN echo b >>/out/b\nFROM first AS second\nFROM second",
        TREE,
        base="tasks AS first",
    ),
    native("ONBUILD of an image", "RUN echo own >>/out", "cat /out", base="onbuild"),
    Build("the image's SHELL", "RUN echo $A >/out", "cat /out", base="shell"),
    Build("the image's user and directory", "RUN (id; pwd) >/tmp/out", "cat /tmp/out", base="app"),
    Build("CMD", f"WORKDIR /opt\nCMD {RECORD}", AWAIT),
    Build("ENTRYPOINT and CMD", f'USER daemon\nENTRYPOINT ["sh", "-c", "{RECORD}"]\nCMD ["a", "b c"]', AWAIT),
    Build("the image's ENTRYPOINT", "RUN true", AWAIT, base="entrypoint"),
    Build("CMD behind the image's ENTRYPOINT", 'CMD ["other", "words"]', AWAIT, base="entrypoint"),
]


def task(directory):
    """A Dockerfile with a test, which runs before and after the task's solution."""
    first, instructions = (directory / "Dockerfile").read_text().split("\n", 1)
    assert first == "FROM tasks"
    test, solution = ((directory / name).read_text() for name in ("test.sh", "solution.sh"))
    check = (
        f"grade() (\n{test})\ngrade; echo before: $?\n(\n{solution}) >/dev/null 2>&1\ngrade; echo after: $?"
    )
    return Build(directory.name, instructions, check, context=str(directory), capabilities=("NET_ADMIN",))


TASK_BUILDS = [task(directory) for directory in sorted(TASKS.iterdir())]
