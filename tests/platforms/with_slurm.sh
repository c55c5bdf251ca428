#!/usr/bin/env bash
# Start a real Slurm with two nodes on this machine, and run a command whose tests will use it.
# Run it inside isolated.sh: this Slurm asks for no credentials, and listens on every interface.
#
#   tests/platforms/with_slurm.sh COMMAND [ARGUMENT ...]
set -euo pipefail
: "${CBM_TUNE_TEST_ISOLATED:?run this inside isolated.sh}"

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
export SLURM_CONF=$folder/slurm.conf CBM_TUNE_TEST_SLURM=1
cat >"$SLURM_CONF" <<END
ClusterName=tests
SlurmctldHost=localhost(127.0.0.2)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=10
MailProg=/bin/true
MpiDefault=none
ProctrackType=${PROCTRACK:-proctrack/pgid}
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmdParameters=config_overrides
StateSaveLocation=$folder/state
SlurmctldPidFile=$folder/slurmctld.pid
SlurmctldLogFile=$folder/slurmctld.log
SlurmdSpoolDir=$folder/%n
SlurmdPidFile=$folder/%n.pid
SlurmdLogFile=$folder/%n.log
NodeName=DEFAULT CPUs=2 RealMemory=65536 Gres=gpu:2
NodeName=first NodeHostname=localhost NodeAddr=127.0.0.2 Port=17001
NodeName=second NodeHostname=localhost NodeAddr=127.0.0.2 Port=17002
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
END
# Slurm hands out these two devices as GPUs. Nothing computes on them.
mknod "$folder/gpu0" c 1 3
mknod "$folder/gpu1" c 1 5
echo "Name=gpu File=$folder/gpu[0-1]" >"$folder/gres.conf"

slurmctld
slurmd -N first
slurmd -N second
timeout 120 srun --quiet --nodes=2 true
"$@"
