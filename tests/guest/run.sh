# Runs the plan that `cargo xtask rig` wrote, and reports each check through the kernel's log.

# run_check LOG COMMAND. The check has a session of its own, so that nothing it started outlives it.
run_check() {
	echo "<6>rig: begin $1" >/dev/kmsg
	BASH_ENV=/rig/scripts/lib.sh setsid bash -c "$2" </dev/null >"/rig/out/$1" 2>&1 &
	wait $!
	local status=$?
	kill -KILL -- -$! 2>/dev/null
	echo "<6>rig: end $status" >/dev/kmsg
}

# use_rdma_core PREFIX: a newer libibverbs and its tools, at the path at which the host installed them.
use_rdma_core() {
	mkdir -p "$1"
	/busybox/mount -t 9p -o trans=virtio,msize=512000,ro,cache=loose rdma-core "$1"
	export PATH=$1/bin:$PATH LD_LIBRARY_PATH=$1/lib
}

# Each libibverbs program loads every provider that is listed here, which takes long under emulation.
/busybox/rm /etc/libibverbs.d
/busybox/mkdir /etc/libibverbs.d
/busybox/ln -s /debian/etc/libibverbs.d/{mlx4,mlx5,mthca,bnxt_re,rxe}.driver /etc/libibverbs.d
/busybox/mkfifo /run/silent

echo 7 >/proc/sys/kernel/printk
ulimit -l unlimited
cd /tmp
source /rig/out/plan.sh
poweroff -f
