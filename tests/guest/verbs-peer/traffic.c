/* The client's end of the checked traffic. tests/traffic/src/script.rs says where each byte goes. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "peer.h"

enum side { SERVER, CLIENT };
enum way { SEND, WRITE, READ };
enum { ROUNDS = 5, INBOX = 64, SHELF = 8192 };

static const uint32_t lengths[ROUNDS] = { 1, 61, 1024, 2049, 4099 };
static const uint64_t addend = 0x01020304f5060708;

/* The server knows the first three parts. A round has the same range in each array of bytes. */
struct memory {
	uint64_t words[INBOX / 8];
	uint8_t inbox[SHELF - INBOX], shelf[SHELF], messages[SHELF], scratch[SHELF];
	uint64_t old;
};

struct run {
	struct queues rc;
	struct memory *memory;
	uint64_t address;
	uint32_t rkey, round, start, length, operations, bytes;
};

static uint8_t byte_at(enum side side, enum way way, uint32_t index)
{
	uint32_t mixed = ((side * 3u + way) << 16 | index) * 0x9e3779b1u;

	return (mixed ^ mixed >> 15) * 0x85ebca6bu >> 24;
}

static uint64_t first_word(enum side side, uint32_t round)
{
	return 0x112233448899aa00 + 16 * side + round;
}

static void enter(struct run *run, uint32_t round)
{
	run->start = round ? run->start + run->length + 1 : 1;
	run->length = lengths[run->round = round];
}

static void expect(const struct run *run, const char *what, uint64_t found, uint64_t expected)
{
	if (found != expected)
		fail("mismatch in %s in round %u: %#" PRIx64 ", not %#" PRIx64, what, run->round, found,
		     expected);
}

/* Fills the round's range of `array`, and returns its start. */
static uint8_t *fill(const struct run *run, uint8_t *array, enum side side, enum way way, uint8_t flip)
{
	for (uint32_t index = run->start; index < run->start + run->length; index++)
		array[index] = byte_at(side, way, index) ^ flip;
	return array + run->start;
}

static void compare(struct run *run, const char *what, const uint8_t *array, enum way way)
{
	for (uint32_t index = run->start; index < run->start + run->length; index++)
		expect(run, what, array[index], byte_at(SERVER, way, index));
	run->operations++;
	run->bytes += run->length;
}

static void transfer(const struct run *run, enum ibv_wr_opcode opcode, uint8_t *bytes, uint32_t area)
{
	struct ibv_send_wr wr = { .opcode = opcode,
				  .wr.rdma = { run->address + area + run->start, run->rkey } };

	post_send(&run->rc, wr, bytes, run->length);
	await(run->rc.qp->send_cq);
}

static void atomic(struct run *run, enum ibv_wr_opcode opcode, uint64_t operand, uint64_t swap,
		   uint64_t before)
{
	struct ibv_send_wr wr = {
		.opcode = opcode,
		.wr.atomic = { run->address + 8 * run->round, operand, swap, run->rkey },
	};

	run->memory->old = 0;
	post_send(&run->rc, wr, &run->memory->old, 8);
	await(run->rc.qp->send_cq);
	expect(run, "an atomic's result", run->memory->old, before);
	run->operations++;
	run->bytes += 8;
}

static void drive(struct run *run, bool corrupt)
{
	const uint64_t first = first_word(SERVER, run->round), sum = first + addend;
	uint8_t *scratch = run->memory->scratch;

	fill(run, scratch, CLIENT, WRITE, 0)[run->length - 1] ^= corrupt;
	transfer(run, IBV_WR_RDMA_WRITE, scratch + run->start, INBOX);
	transfer(run, IBV_WR_RDMA_READ, fill(run, scratch, SERVER, READ, 0xff), SHELF);
	compare(run, "a read", scratch, READ);
	atomic(run, IBV_WR_ATOMIC_FETCH_AND_ADD, addend, 0, first);
	atomic(run, IBV_WR_ATOMIC_CMP_AND_SWP, first, 0, sum);
	atomic(run, IBV_WR_ATOMIC_CMP_AND_SWP, sum, ~first, sum);
}

static void check(struct run *run)
{
	const struct memory *memory = run->memory;
	struct ibv_wc wc = await(run->rc.qp->recv_cq);

	expect(run, "a receive's number", wc.wr_id, run->round);
	expect(run, "a length", wc.byte_len, run->length);
	compare(run, "a send", memory->messages, SEND);
	compare(run, "a write", memory->inbox, WRITE);
	expect(run, "the bytes beside a write",
	       memory->inbox[run->start - 1] | memory->inbox[run->start + run->length], 0);
	expect(run, "the word after the atomics", memory->words[run->round],
	       ~first_word(CLIENT, run->round));
}

void traffic(struct ibv_pd *pd, uint16_t lid, bool corrupt)
{
	struct run run = { .rc = queues_open(pd, IBV_QPT_RC, 0, sizeof(struct memory)) };
	struct memory *memory = run.memory = (struct memory *)run.rc.memory;
	struct remote ours = { htobe64((uintptr_t)memory), htobe32(run.rc.mr->rkey) }, theirs;
	uint8_t data[MAX_DATA];

	for (uint32_t round = 0; round < ROUNDS; round++) {
		enter(&run, round);
		memory->words[round] = first_word(CLIENT, round);
		fill(&run, memory->shelf, CLIENT, READ, 0);
		post_receive(&run.rc, round, memory->messages + run.start, run.length);
	}
	expect(&run, "the server's data", exchange(&run.rc, lid, &ours, sizeof ours, data), sizeof theirs);
	memcpy(&theirs, data, sizeof theirs);
	run.address = be64toh(theirs.address);
	run.rkey = be32toh(theirs.rkey);

	/* Our send goes after the server's has come, so that it ends only when nothing is left to do. */
	for (uint32_t round = 0; round < ROUNDS; round++) {
		enter(&run, round);
		drive(&run, corrupt && round == ROUNDS - 1);
		check(&run);
		transfer(&run, IBV_WR_SEND, fill(&run, memory->scratch, CLIENT, SEND, 0), 0);
	}
	printf("summary: checked %u operations and %u bytes\n", run.operations, run.bytes);
}
