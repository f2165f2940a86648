/* What the parts of verbs-check share. README.md describes the protocol. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdint.h>

enum transport { RC, UC, UD, XRC, TRANSPORTS };
enum corruption { CORRUPT_NONE, CORRUPT_SEND, CORRUPT_WRITE, CORRUPT_READ, CORRUPT_ATOMIC };

struct options {
	const char *device, *host, *tcp_port;
	enum transport transport;
	enum corruption corrupt;
	int ib_port, gid_index, rounds, timeout;
	uint32_t size;
	uint64_t seed;
	uint8_t ack_timeout;
	bool one_way, no_atomics, key_empty_reads;
};

/* One end, as its greeting describes it. */
struct endpoint {
	union ibv_gid gid;
	uint32_t lid, mtu, send_qpn, recv_qpn, psn, srqn, rkey, size;
	uint64_t address;
};

/* Registered memory, and a private copy of what it should hold. */
struct region {
	uint8_t *bytes, *expected;
	struct ibv_mr *mr;
};

struct end {
	struct options options;
	struct endpoint local, remote;
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_cq *send_cq, *recv_cq;
	struct ibv_qp *send_qp, *recv_qp;
	struct ibv_xrcd *xrcd;
	struct ibv_srq *srq;
	struct ibv_ah *ah;
	/* The peer reaches `shared`. Our own requests use `own`, and UD headers land in `header`. */
	struct region shared, own, header;
	uint32_t mtu, max_inline;
	uint64_t sends, receives_posted, receives_done, checked_operations, checked_bytes;
};

enum { MAX_PIECES = 3, UD_HEADER = 40 };

extern const char *const transport_names[TRANSPORTS];

/* link.c: the TCP connection. */
void link_open(const struct options *options);
void link_greet(const struct endpoint *local, struct endpoint *remote, enum transport transport);
const char *link_read(void);
__attribute__((format(printf, 1, 2))) void link_write(const char *format, ...);
/* Tells the peer and the user why, and exits 1. */
__attribute__((format(printf, 1, 2), noreturn)) void fail(const char *format, ...);

/* queues.c: the verbs. */
void queues_open(struct end *end);
void queues_connect(struct end *end);
void queues_close(struct end *end);
void post_receive(struct end *end, uint32_t offset, uint32_t length);
struct ibv_wc await_receive(struct end *end);
/* Posts `wr` with those bytes of `own` in `pieces` SGEs, and waits for it. */
struct ibv_wc perform(struct end *end, struct ibv_send_wr wr, uint32_t offset, uint32_t length,
		      int pieces);
/* Sleeps a moment. False once the timeout has passed; `*deadline` starts as 0. */
bool keep_waiting(const struct end *end, double *deadline);

/* payload.c: what the bytes should be. */
uint64_t next_random(uint64_t *state);
void generate(uint8_t *to, uint32_t length, uint64_t seed);
void fill(struct region *region, uint32_t offset, uint32_t length, uint64_t seed);
/* Fails unless all of `region` is as expected. Counts one operation of `length` bytes. */
void compare(struct end *end, const struct region *region, const char *what, uint32_t length);

/* drive.c and answer.c: the two roles. `answer` returns true when it is our turn to drive. */
void drive(struct end *end, const char *last_command);
bool answer(struct end *end);
