/* The TCP connection between the two ends. */
#include <errno.h>
#include <inttypes.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "check.h"

const char *const transport_names[TRANSPORTS] = { "rc", "uc", "ud", "xrc" };

static FILE *peer;

void fail(const char *format, ...)
{
	char reason[256];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(reason, sizeof reason, format, arguments);
	va_end(arguments);
	fprintf(stderr, "verbs-check: %s\n", reason);
	if (peer)
		dprintf(fileno(peer), "bad %s\n", reason);
	exit(1);
}

static int accept_one(const struct addrinfo *address)
{
	int listener = socket(address->ai_family, SOCK_STREAM, 0), on = 1;

	if (listener < 0 || setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) ||
	    bind(listener, address->ai_addr, address->ai_addrlen) || listen(listener, 1))
		fail("cannot listen: %m");
	int connection = accept(listener, NULL, NULL);

	if (connection < 0)
		fail("cannot accept: %m");
	close(listener);
	return connection;
}

/* The other end may not be listening yet. */
static int connect_within(const struct addrinfo *address, int seconds)
{
	for (int tries = seconds * 20;; tries--) {
		int connection = socket(address->ai_family, SOCK_STREAM, 0);

		if (connection >= 0 && !connect(connection, address->ai_addr, address->ai_addrlen))
			return connection;
		if (errno != ECONNREFUSED || !tries)
			fail("cannot connect: %m");
		close(connection);
		usleep(50000);
	}
}

void link_open(const struct options *options)
{
	struct addrinfo hints = { .ai_flags = AI_PASSIVE, .ai_socktype = SOCK_STREAM }, *address;
	/* The other end may itself wait a whole timeout before it answers. */
	struct timeval patience = { .tv_sec = 2 * options->timeout };
	int error = getaddrinfo(options->host, options->tcp_port, &hints, &address), on = 1;

	if (error)
		fail("bad host or port: %s", gai_strerror(error));
	int connection =
		options->host ? connect_within(address, options->timeout) : accept_one(address);

	freeaddrinfo(address);
	if (setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) ||
	    setsockopt(connection, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) ||
	    !(peer = fdopen(connection, "r")))
		fail("cannot set up the connection: %m");
}

void link_write(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	if (vdprintf(fileno(peer), format, arguments) < 0)
		fail("cannot write to the peer: %m");
	va_end(arguments);
}

const char *link_read(void)
{
	static char line[320];

	if (!fgets(line, sizeof line, peer))
		fail("the peer %s", feof(peer) ? "hung up" : "went silent");
	line[strcspn(line, "\r\n")] = 0;
	if (!strncmp(line, "bad", 3)) {
		fprintf(stderr, "verbs-check: the peer says:%s\n", line + 3);
		exit(1);
	}
	return line;
}

void link_greet(const struct endpoint *local, struct endpoint *remote, enum transport transport)
{
	uint64_t prefix, interface;
	char name[4];

	link_write("verbs-check %s %x %016" PRIx64 "%016" PRIx64 " %x %x %x %x %x %" PRIx64 " %x %x\n",
		   transport_names[transport], local->lid, be64toh(local->gid.global.subnet_prefix),
		   be64toh(local->gid.global.interface_id), local->mtu, local->send_qpn,
		   local->recv_qpn, local->psn, local->srqn, local->address, local->rkey,
		   local->size);
	const char *line = link_read();

	if (sscanf(line, "verbs-check %3s %x %16" SCNx64 "%16" SCNx64 " %x %x %x %x %x %" SCNx64 " %x %x",
		   name, &remote->lid, &prefix, &interface, &remote->mtu, &remote->send_qpn,
		   &remote->recv_qpn, &remote->psn, &remote->srqn, &remote->address, &remote->rkey,
		   &remote->size) != 12)
		fail("malformed greeting: %s", line);
	if (strcmp(name, transport_names[transport]))
		fail("one end is %s and the other %s", transport_names[transport], name);
	if (remote->mtu < 256 || remote->mtu > 4096 || remote->mtu & (remote->mtu - 1))
		fail("an MTU of %u is not a power of two from 256 to 4096", remote->mtu);
	remote->gid.global.subnet_prefix = htobe64(prefix);
	remote->gid.global.interface_id = htobe64(interface);
}
