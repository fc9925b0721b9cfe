#!/usr/bin/env bash
# Trains across two network namespaces that only a veth pair joins, and compares with two workers on one machine.
# Needs root and iproute2. Run it from the checkout: bash benchmarks/two_machines.sh
set -euo pipefail
python=$PWD/.venv/bin/python
folder=$(mktemp -d)
space=sockeye-like-$$
trap 'ip netns delete $space-0; ip netns delete $space-1; rm -rf "$folder"' EXIT

ip netns add $space-0
ip netns add $space-1
ip link add wire netns $space-0 type veth peer name wire netns $space-1
for node in 0 1; do
  ip -n $space-$node address add 10.77.0.$((node + 1))/24 dev wire
  ip -n $space-$node link set wire up
  ip -n $space-$node link set lo up
done

cd "$folder"
"$python" - <<'PYTHON'
from sockeye_like.demos.number_words import distinct_numbers, english, german
for name, spell in (("en", english), ("de", german)):
    open(name, "w").writelines(f"{spell(number)}\n" for number in distinct_numbers(500))
PYTHON
torchrun=("$python" -m torch.distributed.run)
train=(-m sockeye_like.train -s en -t de -vs en -vt de --num-layers 1 --transformer-model-size 32 --batch-size 200
  --max-updates 40 --checkpoint-interval 20 --decode-and-evaluate 20 --threads 1 --use-cpu)

agents=()
for node in 0 1; do
  ip netns exec $space-$node env GLOO_SOCKET_IFNAME=wire "${torchrun[@]}" --nnodes 2 --node-rank $node \
    --master-addr 10.77.0.1 --master-port 29500 "${train[@]}" -o apart &
  agents+=($!)
done
for agent in "${agents[@]}"; do wait "$agent"; done
ip netns exec $space-0 env GLOO_SOCKET_IFNAME=lo "${torchrun[@]}" --nproc_per_node 2 --master-addr 127.0.0.1 \
  "${train[@]}" -q -o together

cmp apart/params.00002 together/params.00002
echo "The same weights, byte for byte; $(ip netns exec $space-1 cat /sys/class/net/wire/statistics/tx_bytes) bytes left node 1."
