/* What the parts of verbs-peer share. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdint.h>

enum { PORT = 1, DEPTH = 64, MAX_DATA = 192, PATIENCE_SECONDS = 120 };

/* A queue pair with completion queues of its own, and the one piece of memory that it uses. */
struct queues {
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	uint8_t *memory;
};

/* A place in memory that a peer may use, as bareverbs::Remote::to_bytes writes it. */
struct __attribute__((packed)) remote {
	__be64 address;
	__be32 rkey;
};

/* queues.c: the verbs. */
__attribute__((format(printf, 1, 2), noreturn)) void fail(const char *format, ...);
double now(void);
/* Makes a queue pair in the state INIT. Its memory starts as zeros, and an RC peer may use all of it. */
struct queues queues_open(struct ibv_pd *pd, enum ibv_qp_type type, uint32_t qkey, size_t bytes);
void modify(const struct queues *queues, struct ibv_qp_attr attributes, int mask);
void post_receive(const struct queues *queues, uint64_t id, void *into, uint32_t length);
void post_send(const struct queues *queues, struct ibv_send_wr wr, void *bytes, uint32_t length);
/* Takes a completion, which must be a success, or returns false once `deadline` has passed. */
bool poll_until(struct ibv_cq *cq, double deadline, struct ibv_wc *wc);
struct ibv_wc await(struct ibv_cq *cq);

/* exchange.c: connects `qp` to the server at `lid`. Returns how many bytes it put in `theirs`. */
size_t exchange(const struct queues *rc, uint16_t lid, const void *ours, size_t length,
		uint8_t theirs[MAX_DATA]);

/* traffic.c and table.c: the two things that a server may offer. */
void traffic(struct ibv_pd *pd, uint16_t lid, bool corrupt);
void table(struct ibv_pd *pd, uint16_t lid);
