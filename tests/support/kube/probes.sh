# Starts a head and a worker with the operator's arguments, and asks what its probes ask.
set -eu
ip link set lo up
ip address add 10.255.0.1/32 dev lo
common="--block --node-ip-address=10.255.0.1 --memory=4294967296 --object-store-memory=100000000"

passes() {
    for _ in $(seq 60); do
        bash -c "$1" && return
        sleep 1
    done
    echo "failed: $1"
    exit 1
}
old() { passes "wget --tries 1 -T 2 -q -O- http://localhost:$1 | grep success"; }
new() { passes "wget --tries 1 -T 2 -q -O- http://10.255.0.1:$1/api/healthz"; }

ray start --head $common --num-cpus=0 --dashboard-host=0.0.0.0 --temp-dir="$(mktemp -d)" \
    --dashboard-agent-listen-port=52365 --metrics-export-port=8080 &
old 52365/api/local_raylet_healthz
old 8265/api/gcs_healthz
new 52365

# The worker's init container waits with this.
passes "ray health-check --address 10.255.0.1:6379"
ray start --address=10.255.0.1:6379 $common --num-cpus=1 \
    --dashboard-agent-listen-port=52366 --metrics-export-port=8081 &
old 52366/api/local_raylet_healthz
new 52366
