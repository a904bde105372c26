#!/bin/sh
# Decides who may use Grafana, then runs the command in its arguments. Compose and `trainmon up` both use it.
set -eu

# Grafana cannot check a request's host against an IPv6 address, so ::1 does not count.
is_local() {
    case "$1" in
        localhost) return 0 ;;
        *[!0-9.]*) return 1 ;;
        127.*) return 0 ;;
    esac
    return 1
}

url="${TRAINMON_GRAFANA_URL:-http://$TRAINMON_BIND:${TRAINMON_GRAFANA_PORT:-3000}}"
host="${url#*://}"
host="${host%%[:/]*}"

# Viewing needs no login only with no token, and while no other host can reach Grafana. It then answers to
# one name and redirects the others, since a site could point its own name at 127.0.0.1 and read it.
export GF_AUTH_ANONYMOUS_ENABLED=false
if [ -z "${TRAINMON_HAS_TOKEN:-}" ] && is_local "$TRAINMON_BIND" && is_local "$host"; then
    export GF_AUTH_ANONYMOUS_ENABLED=true GF_SERVER_ENFORCE_DOMAIN=true GF_SERVER_DOMAIN="$host" GF_SERVER_ROOT_URL="$url"
fi

PROMETHEUS_PASSWORD="$(cat "${TRAINMON_LOGIN_DIR:-/login}/password")"
export PROMETHEUS_PASSWORD

# Grafana takes the password on its first start only, and would fall back on `admin`.
saved="$GF_PATHS_DATA/admin-password"
if [ ! -s "$saved" ]; then
    mkdir -p "$GF_PATHS_DATA"
    password="${TRAINMON_GRAFANA_PASSWORD:-$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')}"
    (umask 077 && printf '%s\n' "$password" >"$saved")
fi
GF_SECURITY_ADMIN_PASSWORD="$(cat "$saved")"
export GF_SECURITY_ADMIN_PASSWORD
if [ "${TRAINMON_GRAFANA_PASSWORD:-$GF_SECURITY_ADMIN_PASSWORD}" != "$GF_SECURITY_ADMIN_PASSWORD" ]; then
    echo "TRAINMON_GRAFANA_PASSWORD counts on the first start only: log in and change the password in Grafana." >&2
fi
echo "Grafana's user is admin, and its first password is in $saved" >&2

exec "$@"
