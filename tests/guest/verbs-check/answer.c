/* The answering role: obeys the peer's commands, and checks what its requests did. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "check.h"

static void check_receive(struct end *end, enum ibv_wc_opcode opcode, bool immediate,
			  uint32_t length, uint64_t seed)
{
	bool datagram = end->options.transport == UD;
	struct ibv_wc wc = await_receive(end);

	if (datagram)
		length += UD_HEADER;
	if (wc.opcode != opcode)
		fail("mismatch in a receive's opcode: %d, not %d", wc.opcode, opcode);
	if (wc.byte_len != length)
		fail("mismatch in a receive's length: %u, not %u", wc.byte_len, length);
	if (immediate != !!(wc.wc_flags & IBV_WC_WITH_IMM))
		fail("mismatch in a receive: immediate data is %s", immediate ? "missing" : "present");
	if (immediate && be32toh(wc.imm_data) != (uint32_t)seed)
		fail("mismatch in immediate data: %08x, not %08x", be32toh(wc.imm_data), (uint32_t)seed);
	if (datagram && wc.src_qp != end->remote.send_qpn)
		fail("mismatch in a datagram's source: %#x, not %#x", wc.src_qp, end->remote.send_qpn);
}

/* A write on UC completes at its sender before it has arrived. */
static void await_unreliable_write(struct end *end, uint32_t offset, uint32_t length)
{
	double deadline = 0;

	while (memcmp(end->shared.bytes + offset, end->shared.expected + offset, length) &&
	       keep_waiting(end, &deadline))
		;
}

static void check_arrival(struct end *end, const char *name, uint32_t offset, uint32_t length,
			  uint64_t seed)
{
	bool sent = !strncmp(name, "sent", 4), immediate = strchr(name, '-');

	generate(end->shared.expected + offset, length, seed);
	if (sent || immediate)
		check_receive(end, sent ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM, immediate, length, seed);
	else if (end->options.transport == UC)
		await_unreliable_write(end, offset, length);
	compare(end, &end->shared, sent ? "a send" : "a write", length);
}

static void obey(struct end *end, const char *line)
{
	uint64_t offset = 0, operand = 0, seed = 0;
	char name[16] = "";
	int words = sscanf(line, "%15s %" SCNx64 " %" SCNx64 " %" SCNx64, name, &offset, &operand, &seed);
#define IS(command, count) (!strcmp(name, command) && words == count)
	uint64_t length = IS("word", 3) ? 8 : operand, size = end->local.size;

	if (offset > size || length > size - offset)
		fail("past the region's %#" PRIx64 " bytes: %s", size, line);
	if (IS("fill", 4)) {
		fill(&end->shared, offset, length, seed);
		if (end->options.corrupt == CORRUPT_READ && length)
			end->shared.bytes[offset + seed % length] ^= 1;
	} else if (IS("post", 3)) {
		post_receive(end, offset, length);
	} else if (IS("word", 3)) {
		memcpy(end->shared.expected + offset, &operand, length);
		compare(end, &end->shared, "an atomic", length);
	} else if (IS("sent", 4) || IS("sent-imm", 4) || IS("written", 4) || IS("written-imm", 4)) {
		check_arrival(end, name, offset, length, seed);
	} else {
		fail("malformed command: %s", line);
	}
}

bool answer(struct end *end)
{
	for (;;) {
		const char *line = link_read();
		bool turn = !strcmp(line, "turn"), last = turn || !strcmp(line, "done");

		if (!last)
			obey(end, line);
		link_write("ok\n");
		if (last)
			return turn;
	}
}
