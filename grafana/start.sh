#!/bin/sh
# Decides who may use Grafana, then runs the command in its arguments. Compose and `trainmon up` both use it.
set -eu

# Viewing needs no login only while no other host can reach Grafana.
case "$TRAINMON_BIND" in
    127.* | localhost | ::1 | "[::1]") export GF_AUTH_ANONYMOUS_ENABLED=true ;;
    *) export GF_AUTH_ANONYMOUS_ENABLED=false ;;
esac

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
