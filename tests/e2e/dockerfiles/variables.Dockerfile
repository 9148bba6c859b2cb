# escape=`
ARG GLOBAL=global
from tools as first
cmd ["dropped"]

from first
arg GREETING=default
arg GLOBAL
arg TARGETARCH
arg UNSET
env OLD one "two" $GLOBAL
env A=1
env A=2 B=$A `
    # A comment, and an empty line.

    C="x  y" D='$A' E=
env F=${UNSET:-fallback} G=${GREETING:+set} PATH=/opt/bin:$PATH
run env | grep -E '^([A-G]|OLD|GREETING|GLOBAL|TARGETARCH|UNSET|PATH|HOME)=' `
    | sort >/tmp/variables
user 1000:7
run echo $(id -u) $(id -g) $HOME $PWD >/tmp/identity
label a=b
expose 80
stopsignal SIGINT
healthcheck --interval=5s CMD true
maintainer someone
entrypoint exec sleep $A
