/* The driving role: posts seeded requests, and has the peer check what they did. */
#include <inttypes.h>
#include <string.h>

#include "check.h"

/* One message: where it is in our region and in the peer's, and what it holds. */
struct message {
	uint32_t here, there, length;
	uint64_t seed;
	int pieces;
	bool immediate, may_inline;
};

static void expect_ok(void)
{
	const char *line = link_read();

	if (strcmp(line, "ok"))
		fail("malformed answer: %s", line);
}

static void command(const char *name, const struct message *m)
{
	link_write("%s %x %x %" PRIx64 "\n", name, m->there, m->length, m->seed);
	expect_ok();
}

static void have_receive_posted(uint32_t offset, uint32_t length)
{
	link_write("post %x %x\n", offset, length);
	expect_ok();
}

static void expect_opcode(struct ibv_wc wc, enum ibv_wc_opcode opcode)
{
	if (wc.opcode != opcode)
		fail("request %" PRIu64 " completed with opcode %d, not %d", wc.wr_id, wc.opcode, opcode);
}

/* The first rounds take the lengths where segmentation goes wrong, and the rest all magnitudes. */
static uint32_t choose_length(const struct end *end, int round, uint32_t limit, uint64_t *random)
{
	const uint32_t mtu = end->mtu;
	const uint32_t edges[] = { limit, 0, 1, mtu - 1, mtu, mtu + 1, 2 * mtu, end->max_inline };
	uint32_t length = next_random(random) % (limit + 1);

	length >>= next_random(random) % 12;
	if ((size_t)round < sizeof edges / sizeof *edges)
		length = edges[round];
	return length < limit ? length : limit;
}

static struct message choose(const struct end *end, int round, uint64_t *random)
{
	uint32_t limit = end->options.size < end->remote.size ? end->options.size : end->remote.size;
	struct message m;

	if (end->options.transport == UD && limit > end->mtu)
		limit = end->mtu;
	m.length = choose_length(end, round, limit, random);
	m.here = next_random(random) % (end->own.mr->length - m.length + 1);
	m.there = next_random(random) % ((uint64_t)end->remote.size - m.length + 1);
	m.seed = next_random(random);
	m.pieces = 1 + next_random(random) % MAX_PIECES;
	m.immediate = next_random(random) % 2;
	m.may_inline = next_random(random) % 2;
	return m;
}

/* Sends or writes the message's payload. */
static struct ibv_wc push(struct end *end, const struct message *m, enum ibv_wr_opcode opcode,
			  enum corruption kind)
{
	struct ibv_send_wr wr = {
		.opcode = opcode,
		.send_flags = m->may_inline && m->length <= end->max_inline ? IBV_SEND_INLINE : 0,
		.imm_data = htobe32(m->seed),
		.wr.rdma = { end->remote.address + m->there, end->remote.rkey },
	};

	fill(&end->own, m->here, m->length, m->seed);
	if (end->options.corrupt == kind && m->length)
		end->own.bytes[m->here + m->seed % m->length] ^= 1;
	return perform(end, wr, m->here, m->length, m->pieces);
}

static void check_send(struct end *end, struct message m)
{
	enum ibv_wr_opcode opcode = m.immediate ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND;

	have_receive_posted(m.there, m.length);
	expect_opcode(push(end, &m, opcode, CORRUPT_SEND), IBV_WC_SEND);
	command(m.immediate ? "sent-imm" : "sent", &m);
}

static void check_write(struct end *end, struct message m)
{
	enum ibv_wr_opcode opcode = m.immediate ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_RDMA_WRITE;

	if (m.immediate)
		have_receive_posted(0, 0);
	expect_opcode(push(end, &m, opcode, CORRUPT_WRITE), IBV_WC_RDMA_WRITE);
	command(m.immediate ? "written-imm" : "written", &m);
}

static void check_read(struct end *end, struct message m)
{
	/* An empty read needs no key, and today's Soft-RoCE answers its retry only if it has none. */
	bool keyed = m.length || end->options.key_empty_reads;
	struct ibv_send_wr wr = {
		.opcode = IBV_WR_RDMA_READ,
		.wr.rdma = { end->remote.address + m.there, keyed ? end->remote.rkey : 0 },
	};

	command("fill", &m);
	expect_opcode(perform(end, wr, m.here, m.length, m.pieces), IBV_WC_RDMA_READ);
	generate(end->own.expected + m.here, m.length, m.seed);
	compare(end, &end->own, "a read", m.length);
}

/* One atomic on a word that holds `before`. Checks what came back, and what the word became. */
static void check_atomic(struct end *end, const struct message *m, enum ibv_wr_opcode opcode,
			 uint64_t compare_add, uint64_t swap, uint64_t before, uint64_t after)
{
	bool adds = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
	struct ibv_send_wr wr = {
		.opcode = opcode,
		.wr.atomic = { end->remote.address + m->there, compare_add, swap, end->remote.rkey },
	};

	if (end->options.corrupt == CORRUPT_ATOMIC)
		wr.wr.atomic.compare_add ^= 1ull << 40;
	expect_opcode(perform(end, wr, m->here, 8, 1), adds ? IBV_WC_FETCH_ADD : IBV_WC_COMP_SWAP);
	memcpy(end->own.expected + m->here, &before, 8);
	compare(end, &end->own, adds ? "a fetch-and-add" : "a compare-and-swap", 8);
	link_write("word %x %" PRIx64 "\n", m->there, after);
	expect_ok();
}

static void check_atomics(struct end *end, uint64_t *random)
{
	struct message m = { .length = 8, .seed = next_random(random) };
	uint64_t add = next_random(random), swap = next_random(random), first;

	if (end->remote.size < 8 || end->remote.address % 8)
		fail("the peer's region has no aligned word for an atomic");
	m.here = next_random(random) % (end->own.mr->length / 8) * 8;
	m.there = next_random(random) % (end->remote.size / 8) * 8;
	generate((uint8_t *)&first, 8, m.seed);
	uint64_t sum = first + add, near_miss = sum ^ 1ull << m.seed % 64;

	command("fill", &m);
	check_atomic(end, &m, IBV_WR_ATOMIC_FETCH_AND_ADD, add, 0, first, sum);
	check_atomic(end, &m, IBV_WR_ATOMIC_CMP_AND_SWP, near_miss, swap, sum, sum);
	check_atomic(end, &m, IBV_WR_ATOMIC_CMP_AND_SWP, sum, swap, sum, swap);
}

void drive(struct end *end, const char *last_command)
{
	const struct options *options = &end->options;
	bool reliable = options->transport == RC || options->transport == XRC;
	/* The two ends must not send the same payloads. */
	uint64_t random = options->host ? options->seed : ~options->seed;

	for (int round = 0; round < options->rounds; round++) {
		check_send(end, choose(end, round, &random));
		if (options->transport != UD)
			check_write(end, choose(end, round, &random));
		if (reliable)
			check_read(end, choose(end, round, &random));
		if (reliable && !options->no_atomics)
			check_atomics(end, &random);
	}
	link_write("%s\n", last_command);
	expect_ok();
}
