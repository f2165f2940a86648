#!/bin/bash
# checks.sh CHECK [ARGUMENT...]: one use of unmodified programs, under `bareverbs run`.
# $TREE has a Debian release's files, and the programs on PATH run on its own loader and libraries.
set -euo pipefail
here=$(dirname "$0") port=$((20000 + $$ % 10000))

fail() {
	echo "failed: $*"
	exit 1
}

# Starts a server, and returns once it has a card and waits, or has ended.
serve() {
	"$@" &
	server=$!
	local rests=0
	while ((rests < 3)) && kill -0 $server 2>/dev/null; do
		sleep 0.05
		grep -qs bareverbs-event /proc/$server/task/*/comm && grep -qs '^State:.S' /proc/$server/status && ((++rests)) || rests=0
	done
}

# The same for one that first listens on TCP's $port.
serve_tcp() {
	"$@" &
	server=$!
	until grep -qs "$(printf ':%04X 0*:0000 0A' $port)" /proc/net/tcp{,6} || ! kill -0 $server; do sleep 0.02; done
}

client() {
	"$@" || fail "the client exited with $?"
	wait $server || fail "the server exited with $?"
}

devinfo() {
	ibv_devinfo -v | tee said
	grep -q PORT_ACTIVE said && ibv_devices | grep bareverbs0
}

# The first GID of RoCE v2 is the second.
gid() {
	! ibv_devinfo | grep -q Ethernet || echo "$1 1"
}

pingpong() {
	local tool=("ibv_$1_pingpong" -p $port -n 500 $(gid -g) "${@:2}")
	# To the XRC tool, -c is a number of clients.
	[[ $1 == xsrq ]] || tool+=(-c)
	serve_tcp "${tool[@]}" >served
	client "${tool[@]}" localhost >said
	cat served said
	# The tools report wrong data, and exit 0 all the same.
	! grep -q 'invalid data' served || fail "wrong data arrived"
	grep -q -E '^(500 iters|success)' said
}

perftest() {
	local tool=("$@" -p $port -F -n 200)
	[[ $* == *-R* ]] && serve "${tool[@]}" >served || { [[ $* != *-R* ]] && serve_tcp "${tool[@]}" $(gid -x) >served; }
	client "${tool[@]}" $([[ $* == *-R* ]] || gid -x) 127.0.0.1 >said
	cat said
	grep -q -E '^ [0-9]+ +[1-9]00 ' said || fail "it printed no result"
}

ping() {
	serve rping -s -p $port -S 5000 -V "$@"
	client rping -c -p $port -a 127.0.0.1 -C 100 -S 5000 -V -v "$@" >said
	[[ $(grep -c 'ping data: rdma-ping-' said) == 100 ]] || fail "not all pings came back"
}

matose() {
	serve ucmatose -p $port -c 8 "$@"
	client ucmatose -p $port -c 8 "$@" -s 127.0.0.1
}

addy() {
	serve udaddy -c 4
	client udaddy -c 4 -s 127.0.0.1
}

multicast() {
	serve mckey -m 239.1.2.3 -b 127.0.0.1
	client mckey -m 239.1.2.3 -b 127.0.0.1 -s
}

synchronous() {
	serve rdma_server -p $port
	client rdma_client -p $port -s "$1"
}

# fio asks for no retries when its peer has no receive, so its server must post them all at the start.
# It can verify only what is sent, and a client that adds no checksums shows that it does.
storage() {
	local job=(fio --thread --name=job --ioengine=rdma --port=$port --bs=32k --size=4m)
	serve "${job[@]}" --rw=read --iodepth=128 --verify=crc32c &>served
	local writer=("${job[@]}" --rw=write --iodepth=8 --hostname=127.0.0.1 --verb="$1" --do_verify=0)
	if [[ ${2-} == unchecked ]]; then
		"${writer[@]}" || true
		! wait $server || fail "the server has verified nothing"
		grep 'verify: bad magic' served
	else
		client "${writer[@]}" --verify=crc32c >said
		cat served said
		grep -q 'err= 0' served && grep -q 'err= 0' said
	fi
}

quick_perf() {
	serve_tcp qperf -lp $port
	qperf -lp $port -t 1 localhost "$@" quit | tee said
	[[ $(grep -c -E '(bw|latency) +=' said) -ge 2 ]]
}

pyverbs() {
	cp -r "$TREE/usr/share/doc/rdma-core/tests" .
	gunzip tests/*.gz
	python3 "$here/../guest/pyverbs/run.py" "$1" "${*:2}" --dev bareverbs0 --port 1
}

fabric() {
	local tool=(fi_pingpong -p "$1" -e "$2" -c -I 50 -S 65536)
	serve_tcp "${tool[@]}" -B $port
	client "${tool[@]}" -P $port 127.0.0.1
}

ucx() {
	export UCX_TLS=rc_verbs,ud_verbs UCX_NET_DEVICES=bareverbs0:1
	# One that is built with MPI would take itself for a rank.
	local tool=(ucx_perftest -p $port)
	[[ $(ucx_perftest -h 2>&1) != *MPI* ]] || tool+=(-P 0)
	serve_tcp "${tool[@]}"
	client "${tool[@]}" 127.0.0.1 -t "$1" -s 65536 -n 100 -w 10
}

mpi() {
	export UCX_TLS=rc_verbs,ud_verbs,self UCX_NET_DEVICES=bareverbs0:1
	export OPAL_PREFIX=$TREE/usr PMIX_INSTALL_PREFIX=$TREE/usr PMIX_PREFIX=$TREE/usr PRTE_PREFIX=$TREE/usr
	export OMPI_PRTERUN=$(command -v prterun) OMPI_MCA_plm_rsh_agent=false
	mpirun -n 4 --oversubscribe --mca pml ucx --mca btl self --mca opal_common_ucx_tls any \
		--mca opal_common_ucx_devices any "$(command -v python3)" "$here/allreduce.py" | tee said
	[[ $(grep -c 'the sums are right' said) == 4 ]]
}

# The guest rig's own programs in C, which check every byte.
payload() {
	serve_tcp verbs-check -p $port -t "$1" $(gid -g)
	client verbs-check -p $port -t "$1" $(gid -g) 127.0.0.1
}

rules() {
	verbs-rules bareverbs0 1 bareverbs0 1 "$@"
}

# promise NAME [WORDS...]: that one of promises.c holds, and those words are among the explanations.
promise() {
	promises "$1" 2>said || { cat said && fail "it does not hold"; }
	cat said
	for words in "${@:2}"; do
		grep -q "^bareverbs\[[0-9]*\]: .*$words" said || fail "nothing says: $words"
	done
	[[ $# != 1 || ! -s said ]] || fail "a correct program was told off"
}

"$@"
