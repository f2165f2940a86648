# What every check can use. Bash reads this file before each script, through BASH_ENV.
#
# The family's script defines `load` and `unload`, and sets:
#   DEV_A, DEV_B  the RDMA devices at the two ends of an exchange
#   GID           the GID index on RoCE, and nothing on InfiniBand
#   EMPTY_GID     the index of a hole in the GID table, if 15 is none
#   DRIVER        the kernel driver that binds to the cards
# A check's row can set:
#   PARAMETERS    for the driver's module
#   PORT_A, PORT_B, ONE_CARD  where the two ends are
#   OPENSM        to run opensm on DEV_A whenever the drivers are loaded
#   VFIO          to take the second card from its driver, and bind it to vfio-pci
set -euo pipefail
: "${PARAMETERS=}" "${GID=}" "${PORT_A=1}" "${PORT_B=1}" "${ONE_CARD=}" "${OPENSM=}" "${VFIO=}"
source "/rig/scripts/families/$FAMILY.sh"
[[ -z $ONE_CARD ]] || DEV_B=$DEV_A
# The name by which bareverbs opens the second card.
OURS=$DEV_B
[[ -z $VFIO ]] || OURS=vfio:0000:02:00.0

fail() {
	echo "failed: $*" >&2
	exit 1
}

# nap SECONDS: `sleep` without a new process, which would cost an emulated CPU more than the wait saves.
nap() {
	read -rt "$1" <>/run/silent || true
}

# await COMMAND...: waits until it succeeds. The check's own timeout bounds the wait.
await() {
	until "$@"; do nap 0.1; done
}

port_is() {
	[[ -e /sys/class/infiniband/$1/ports/$2/state && $(</sys/class/infiniband/$1/ports/$2/state) == *": $3" ]]
}

await_ports() {
	await port_is "$DEV_A" "$PORT_A" "$1"
	await port_is "$DEV_B" "$PORT_B" "$1"
}

# Loads the drivers with $PARAMETERS, unless they are loaded so already.
up() {
	[[ -e /run/parameters && $(</run/parameters) == "$PARAMETERS" ]] && return
	down
	load $PARAMETERS
	echo "$PARAMETERS" >/run/parameters
	local device
	for device in "$DEV_A" "$DEV_B"; do
		[[ -e /sys/class/infiniband/$device ]] || fail "the driver did not register $device"
	done
	[[ -z $OPENSM ]] || start_opensm
	await_ports ACTIVE
	[[ -z $VFIO ]] || bind_to_vfio "$(card 2)"
}

# Older kernels' Soft-RoCE needs a checksum module, which newer ones do not have.
load_rxe() {
	modprobe --quiet crc32_generic || true
	modprobe rdma_rxe
}

bind_to_vfio() {
	modprobe -a vfio-pci vfio_iommu_type1
	echo vfio-pci >"/sys/bus/pci/devices/$1/driver_override"
	[[ ! -e /sys/bus/pci/devices/$1/driver ]] || echo "$1" >"/sys/bus/pci/devices/$1/driver/unbind"
	echo "$1" >/sys/bus/pci/drivers_probe
}

# It has a session of its own, so that it serves the later checks too.
start_opensm() {
	await port_is "$DEV_A" "$PORT_A" INIT
	cat /sys/class/infiniband/*/ports/*/state >/run/states-before-opensm
	local guid
	guid=$(cut -d: -f5- "/sys/class/infiniband/$DEV_A/ports/$PORT_A/gids/0" | tr -d :)
	# It would give up on a packet after 200 ms, which an emulated guest can take.
	echo 'force_log_flush TRUE' >/run/opensm.conf
	setsid opensm --config /run/opensm.conf --guid "0x$guid" --timeout 5000 \
		--log_file /rig/out/opensm.txt &>/dev/null &
	echo $! >/run/opensm.pid
}

down() {
	[[ -e /run/parameters ]] || return 0
	rm /run/parameters
	if [[ -e /run/opensm.pid ]]; then
		kill -KILL "$(</run/opensm.pid)"
		await test ! -e "/proc/$(</run/opensm.pid)"
		rm /run/opensm.pid
	fi
	unload
}

listening() {
	local socket sockets table
	printf -v socket ':%04X [0:]+ 0A ' "$1"
	for table in /proc/net/tcp /proc/net/tcp6; do
		read -rd '' sockets <$table || true
		[[ $sockets =~ $socket ]] && return
	done
	return 1
}

# pair PORT SERVER... -- CLIENT...: starts the client once the server listens on that TCP port.
# Both must succeed.
pair() {
	local port=$1 server=()
	shift
	while [[ $1 != -- ]]; do
		server+=("$1")
		shift
	done
	shift
	"${server[@]}" &
	local pid=$!
	until listening "$port"; do
		kill -0 $pid 2>/dev/null || fail "${server[0]} ended before it listened"
		nap 0.05
	done
	"$@" || {
		local status=$?
		# A server that went on waiting would keep the check's pipes open.
		kill $pid 2>/dev/null || true
		fail "the client, $1, exited with $status"
	}
	wait $pid || fail "the server, ${server[0]}, exited with $?"
}

# both_ends PORT COMMAND...: a server on DEV_A and its client on DEV_B. Each stock tool takes -d and -i.
both_ends() {
	local port=$1
	shift
	pair "$port" "$@" -d "$DEV_A" -i "$PORT_A" -- "$@" -d "$DEV_B" -i "$PORT_B" 127.0.0.1
}

# rust_test PROGRAM WORDS: the one ignored test whose name contains WORDS, under $UNDER if that is set.
# One arena keeps all that malloc holds in the heap, where a search for leaked mappings ignores it.
rust_test() {
	OURS=$OURS GID=$GID MALLOC_ARENA_MAX=1 ${UNDER-} "$1" --ignored --nocapture "$2" | tee rust_test.out
	grep -q 'ok. 1 passed' rust_test.out || fail "not exactly one test is called $2"
}

# The network interface of port $2 of device $1.
netdev() {
	basename "$(dirname "$(grep -lx $(($2 - 1)) "/sys/class/infiniband/$1"/device/net/*/dev_port)")"
}

# Gives DEV_A's IP over InfiniBand interface the address 192.0.2.1. That needs opensm.
ipoib_up() {
	modprobe -a ib_ipoib rdma_ucm
	local link
	link=$(netdev "$DEV_A" "$PORT_A")
	ip address replace 192.0.2.1/24 dev "$link"
	ip link set "$link" up
	await grep -qx 1 "/sys/class/net/$link/carrier"
}

# The PCI address of card N, counting from 1.
card() {
	echo "0000:0$1:00.0"
}

# Has the kernel remove card N as it does on a hot unplug. QEMU 11 aborts on its own `device_del` of
# a vfio-user card.
unplug() {
	echo 1 >"/sys/bus/pci/devices/$(card "$1")/remove"
}

# Brings removed cards back.
plug() {
	echo 1 >/sys/bus/pci/rescan
}

# What `--shell` runs.
prompt() {
	echo 5 >/proc/sys/kernel/printk
	echo "Devices: $(ls /sys/class/infiniband 2>/dev/null | xargs). Leave with exit." >/dev/ttyS0
	echo 'source /rig/scripts/lib.sh; set +euo pipefail; PS1="guest# "' >/run/bashrc
	# A check runs in the background, which would make the prompt ignore Ctrl-C.
	exec env --default-signal bash --rcfile /run/bashrc -i <>/dev/ttyS0 >&0 2>&0
}
