#!/bin/sh
# Writes the first configuration of a server or a Sentinel, and then runs COMMAND if there is one.
# Each rewrites its file at a failover, so a file that exists is left as it is.
set -eu

fail() {
    echo "configure.sh: $1" >&2
    exit 1
}

# The values go into the file unquoted.
require() {
    case $2 in
    "") fail "set $1" ;;
    *[!A-Za-z0-9._:+/=-]*) fail "$1 may have only letters, digits and ._:+/=-" ;;
    esac
}

server() {
    cat <<END
port $port
dir /var/lib/shardkv
masterauth $SHARDKV_PASSWORD
replica-announce-ip $SHARDKV_ADDRESS
appendonly yes
metrics-port ${SHARDKV_METRICS_PORT:-9121}

# A master that is cut off from both replicas stops taking writes.
min-replicas-to-write 1
min-replicas-max-lag 5
END
    [ "$SHARDKV_ADDRESS" = "$SHARDKV_MASTER" ] || echo "replicaof $SHARDKV_MASTER $port"
}

sentinel() {
    cat <<END
port ${SHARDKV_SENTINEL_PORT:-26379}
sentinel announce-ip $SHARDKV_ADDRESS
sentinel monitor shardkv $SHARDKV_MASTER $port 2
sentinel auth-pass shardkv $SHARDKV_PASSWORD
sentinel down-after-milliseconds shardkv 5000
sentinel failover-timeout shardkv 60000
END
    [ -z "${SHARDKV_LOOKUP_PASSWORD-}" ] || echo "user lookup on >$SHARDKV_LOOKUP_PASSWORD" \
        "&+switch-master +subscribe +ping +client|setname +client|setinfo +sentinel|masters" \
        "+sentinel|master +sentinel|replicas +sentinel|slaves +sentinel|sentinels" \
        "+sentinel|get-master-addr-by-name"
}

case $#:${1-} in
[01]:*) fail "usage: configure.sh server|sentinel FILE [COMMAND ...]" ;;
*:server | *:sentinel) kind=$1 file=$2 ;;
*) fail "$1 is neither server nor sentinel" ;;
esac
shift 2

if [ -e "$file" ]; then
    echo "configure.sh: $file exists, and is left as it is" >&2
else
    port=${SHARDKV_PORT:-6379}
    require SHARDKV_PASSWORD "${SHARDKV_PASSWORD-}"
    require SHARDKV_ADDRESS "${SHARDKV_ADDRESS-}"
    require SHARDKV_MASTER "${SHARDKV_MASTER-}"
    require SHARDKV_LOOKUP_PASSWORD "${SHARDKV_LOOKUP_PASSWORD:-unused}"
    umask 077
    {
        echo "bind ${SHARDKV_BIND:-$SHARDKV_ADDRESS}"
        echo "requirepass $SHARDKV_PASSWORD"
        $kind
    } >"$file.new"
    mv "$file.new" "$file"
fi
[ $# -eq 0 ] || exec "$@"
