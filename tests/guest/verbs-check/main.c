/* verbs-check: checks every byte that libibverbs moves. See README.md. */
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "check.h"

static const char usage[] =
	"Usage: verbs-check [OPTIONS] [HOST]    connects to HOST, or else waits for a peer\n"
	"  -d, --device NAME      the RDMA device (the first)\n"
	"  -i, --ib-port N        its port (1)\n"
	"  -g, --gid-index N      send global route headers from this GID; RoCE needs it\n"
	"  -p, --port N           the TCP port (18516)\n"
	"  -t, --transport NAME   rc, uc, ud or xrc (rc)\n"
	"  -s, --size BYTES       the longest message (65536)\n"
	"  -n, --rounds N         how often to do each operation (24)\n"
	"      --seed N           chooses lengths, offsets and payloads (1)\n"
	"      --timeout SECONDS  how long to wait for a completion or the peer (30)\n"
	"      --ack-timeout N    resend after 4 us times 2^N (20, since an emulated guest can stall)\n"
	"      --no-atomics       for a device that has none\n"
	"      --key-empty-reads  give a read of no bytes the peer's key, not 0\n"
	"      --one-way          drive the peer, but give it no turn\n"
	"      --corrupt KIND     spoil one byte of a send, write, read or atomic\n";

static uint64_t number(uint64_t least, uint64_t most)
{
	char *rest;

	errno = 0;
	uint64_t value = strtoull(optarg, &rest, 0);

	if (errno || rest == optarg || *rest || value < least || value > most)
		fail("'%s' is not a number from %" PRIu64 " to %" PRIu64, optarg, least, most);
	return value;
}

static int choice(const char *const *names, int count)
{
	for (int index = 0; index < count; index++)
		if (!strcasecmp(optarg, names[index]))
			return index;
	fail("'%s' is not one of the choices in --help", optarg);
}

static struct options parse(int argc, char **argv)
{
	static const char *const corruptions[] = { "none", "send", "write", "read", "atomic" };
	static const struct option names[] = {
		{ "device", 1, 0, 'd' },     { "ib-port", 1, 0, 'i' },   { "gid-index", 1, 0, 'g' },
		{ "port", 1, 0, 'p' },       { "transport", 1, 0, 't' }, { "size", 1, 0, 's' },
		{ "rounds", 1, 0, 'n' },     { "seed", 1, 0, 'S' },      { "timeout", 1, 0, 'T' },
		{ "no-atomics", 0, 0, 'A' }, { "one-way", 0, 0, 'O' },   { "corrupt", 1, 0, 'C' },
		{ "help", 0, 0, 'h' },       { "ack-timeout", 1, 0, 'K' },
		{ "key-empty-reads", 0, 0, 'E' }, { 0 },
	};
	struct options options = { .tcp_port = "18516", .ib_port = 1, .gid_index = -1, .rounds = 24,
				   .timeout = 30, .size = 65536, .seed = 1, .ack_timeout = 20 };

	for (int key; (key = getopt_long(argc, argv, "d:i:g:p:t:s:n:h", names, NULL)) != -1;) {
		switch (key) {
		case 'd': options.device = optarg; break;
		case 'i': options.ib_port = number(1, 255); break;
		case 'g': options.gid_index = number(0, 255); break;
		case 'p': options.tcp_port = optarg; break;
		case 't': options.transport = choice(transport_names, TRANSPORTS); break;
		case 's': options.size = number(8, 1 << 30); break;
		case 'n': options.rounds = number(1, INT32_MAX); break;
		case 'S': options.seed = number(0, UINT64_MAX); break;
		case 'T': options.timeout = number(1, 86400); break;
		case 'K': options.ack_timeout = number(1, 31); break;
		case 'A': options.no_atomics = true; break;
		case 'E': options.key_empty_reads = true; break;
		case 'O': options.one_way = true; break;
		case 'C': options.corrupt = choice(corruptions, CORRUPT_ATOMIC + 1); break;
		case 'h': fputs(usage, stdout); exit(0);
		default: fputs(usage, stderr); exit(2);
		}
	}
	if (argc - optind > 1)
		fail("give one host at most");
	options.host = argv[optind];
	return options;
}

int main(int argc, char **argv)
{
	struct end end = { .options = parse(argc, argv) };

	signal(SIGPIPE, SIG_IGN);
	queues_open(&end);
	link_open(&end.options);
	link_greet(&end.local, &end.remote, end.options.transport);
	queues_connect(&end);
	if (end.options.host)
		drive(&end, end.options.one_way ? "done" : "turn");
	if (!(end.options.host && end.options.one_way) && answer(&end))
		drive(&end, "done");
	queues_close(&end);
	printf("verbs-check: %s: posted %" PRIu64 " requests; checked %" PRIu64 " operations and %" PRIu64
	       " bytes\n", transport_names[end.options.transport], end.sends,
	       end.checked_operations, end.checked_bytes);
	return 0;
}
