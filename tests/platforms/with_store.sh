#!/usr/bin/env bash
# Start a real S3 server over HTTPS with a private CA, and run a command whose tests will use it.
# Run it inside isolated.sh, which ends the server afterwards.
#
#   tests/platforms/with_store.sh minio|ceph COMMAND [ARGUMENT ...]
set -euo pipefail
: "${CBM_TUNE_TEST_ISOLATED:?run this inside isolated.sh}"

key=test-access-key secret=test-secret-key port=9443
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

minio_server() {
  MINIO_ROOT_USER=$key MINIO_ROOT_PASSWORD=$secret MINIO_UPDATE=off MINIO_BROWSER=off \
    minio server --certs-dir "$folder" --address "127.0.0.1:$port" "$folder/data" &
}

# One monitor, one object store in memory, and the S3 gateway.
ceph_server() {
  local id
  id=$(cat /proc/sys/kernel/random/uuid)
  export CEPH_CONF=$folder/ceph.conf
  cat >"$CEPH_CONF" <<END
[global]
fsid = $id
mon host = v2:127.0.0.1:3300
public addr = 127.0.0.1
cluster addr = 127.0.0.1
auth cluster required = none
auth service required = none
auth client required = none
ms mon client mode = crc
run dir = $folder
log file = $folder/\$name.log
mon cluster log file = $folder/cluster.log
mon data = $folder/mon
mon data avail crit = 0
osd data = $folder/osd
osd objectstore = memstore
memstore device bytes = 4294967296
osd crush chooseleaf type = 0
osd pool default size = 1
osd pool default pg num = 4
rgw data = $folder
rgw frontends = beast ssl_endpoint=127.0.0.1:$port ssl_certificate=$folder/public.crt ssl_private_key=$folder/private.key
END
  mkdir "$folder/osd"
  monmaptool --create --fsid "$id" --addv a '[v2:127.0.0.1:3300]' "$folder/monmap"
  ceph-mon --id a --mkfs --monmap "$folder/monmap"
  ceph-mon --id a
  ceph --connect-timeout 120 osd create
  ceph-osd --id 0 --mkfs
  ceph-osd --id 0
  timeout 300 radosgw-admin user create --uid tests --display-name tests \
    --access-key $key --secret $secret
  radosgw --foreground &
}

python -m trustme --quiet --dir "$folder" --identities 127.0.0.1
mv "$folder/server.pem" "$folder/public.crt"
mv "$folder/server.key" "$folder/private.key"
"$1_server" >/dev/null
CBM_TUNE_TEST_S3=https://127.0.0.1:$port CBM_TUNE_TEST_CA=$folder/client.pem "${@:2}"
