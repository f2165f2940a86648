/* The client's side of the endpoint exchange, written from the rustdoc of bareverbs::exchange. */
#include <stddef.h>
#include <string.h>
#include <sys/random.h>

#include "peer.h"

enum kind { REQUEST = 1, REPLY, READY, DONE, REFUSE };
enum { QKEY = 0x42565831, FIRST_QPN = 2, LAST_QPN = 2047, READIES = 20, ROUTE_HEADER = 40 };

struct __attribute__((packed)) message {
	char magic[4];
	uint8_t version, kind;
	__be16 length;
	uint64_t token;
	uint8_t endpoint_version, mtu;
	__be16 lid;
	__be32 qpn, psn;
	uint8_t gid[16], reads, roce_versions, mac[6], data[MAX_DATA];
};

#define HEADER offsetof(struct message, data)
_Static_assert(HEADER == 52, "the data starts at byte 52");

struct mailbox {
	struct message out;
	struct {
		uint8_t route_header[ROUTE_HEADER];
		struct message message;
	} in[DEPTH];
};

struct client {
	struct queues ud;
	struct mailbox *mailbox;
	struct ibv_ah *server;
};

/* Sends the outgoing message to each of these queue pairs. */
static void say(const struct client *client, uint32_t first, uint32_t last)
{
	struct message *out = &client->mailbox->out;

	for (uint32_t qpn = first; qpn <= last;) {
		int posted = 0;

		for (; posted < DEPTH && qpn <= last; posted++, qpn++) {
			struct ibv_send_wr wr = { .opcode = IBV_WR_SEND,
						  .wr.ud = { client->server, qpn, QKEY } };

			post_send(&client->ud, wr, out, HEADER + be16toh(out->length));
		}
		while (posted--)
			await(client->ud.qp->send_cq);
	}
}

static void listen_on(const struct client *client, int slot)
{
	post_receive(&client->ud, slot, &client->mailbox->in[slot], sizeof *client->mailbox->in);
}

/* Waits for a message of that kind with our token. Returns its source, or 0 if none came. */
static uint32_t hear(const struct client *client, enum kind kind, double seconds, struct message *in)
{
	const double deadline = now() + seconds;

	for (struct ibv_wc wc; poll_until(client->ud.qp->recv_cq, deadline, &wc);) {
		*in = client->mailbox->in[wc.wr_id].message;
		listen_on(client, wc.wr_id);
		if (wc.byte_len < ROUTE_HEADER + HEADER + be16toh(in->length) ||
		    memcmp(in->magic, "BVEX", 4) || in->token != client->mailbox->out.token)
			continue;
		if (in->kind == REFUSE)
			fail("the server refused");
		if (in->version != 1 || in->endpoint_version != 1)
			fail("the server's message has another format");
		if (in->kind == kind)
			return wc.src_qp;
	}
	return 0;
}

static void connect_to(const struct queues *rc, const struct message *ours, const struct message *theirs)
{
	if (theirs->mtu < IBV_MTU_256 || theirs->mtu > IBV_MTU_4096 || !theirs->reads)
		fail("the server has the MTU code %u, and answers %u reads", theirs->mtu, theirs->reads);
	modify(rc,
	       (struct ibv_qp_attr){
		       .qp_state = IBV_QPS_RTR,
		       .ah_attr = { .dlid = be16toh(theirs->lid), .port_num = PORT },
		       .path_mtu = ours->mtu < theirs->mtu ? ours->mtu : theirs->mtu,
		       .dest_qp_num = be32toh(theirs->qpn),
		       .rq_psn = be32toh(theirs->psn),
		       .max_dest_rd_atomic = ours->reads,
		       .min_rnr_timer = 12,
	       },
	       IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
		       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
	/* A timeout of four seconds, since a busy host can stall the cards. */
	modify(rc,
	       (struct ibv_qp_attr){
		       .qp_state = IBV_QPS_RTS,
		       .sq_psn = be32toh(ours->psn),
		       .max_rd_atomic = ours->reads < theirs->reads ? ours->reads : theirs->reads,
		       .timeout = 20,
		       .retry_cnt = 7,
		       .rnr_retry = 7,
	       },
	       IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
		       IBV_QP_RNR_RETRY);
}

static struct message request(const struct queues *rc, const void *data, size_t length)
{
	struct ibv_port_attr port;
	union ibv_gid gid;
	uint64_t token;

	if (ibv_query_port(rc->qp->context, PORT, &port) || ibv_query_gid(rc->qp->context, PORT, 0, &gid) ||
	    getrandom(&token, sizeof token, GRND_INSECURE) != sizeof token)
		fail("cannot describe this end: %m");
	struct message message = {
		.magic = { 'B', 'V', 'E', 'X' },
		.version = 1,
		.kind = REQUEST,
		.length = htobe16(length),
		.token = token,
		.endpoint_version = 1,
		.mtu = port.active_mtu,
		.lid = htobe16(port.lid),
		.qpn = htobe32(rc->qp->qp_num),
		.psn = htobe32(token & 0xffffff),
		.reads = 4,
	};

	memcpy(message.gid, gid.raw, sizeof gid.raw);
	memcpy(message.data, data, length);
	return message;
}

size_t exchange(const struct queues *rc, uint16_t lid, const void *ours, size_t length,
		uint8_t theirs[MAX_DATA])
{
	struct client client = {
		.ud = queues_open(rc->qp->pd, IBV_QPT_UD, QKEY, sizeof(struct mailbox)),
		.server = ibv_create_ah(rc->qp->pd, &(struct ibv_ah_attr){ .dlid = lid, .port_num = PORT }),
	};
	struct message *out = &(client.mailbox = (struct mailbox *)client.ud.memory)->out, reply, done;
	uint32_t server_qpn = 0;

	if (!client.server)
		fail("cannot create an address: %m");
	for (int slot = 0; slot < DEPTH; slot++)
		listen_on(&client, slot);
	modify(&client.ud, (struct ibv_qp_attr){ .qp_state = IBV_QPS_RTR }, 0);
	modify(&client.ud, (struct ibv_qp_attr){ .qp_state = IBV_QPS_RTS }, IBV_QP_SQ_PSN);

	*out = request(rc, ours, length);
	for (double deadline = now() + PATIENCE_SECONDS; !server_qpn;) {
		if (now() > deadline)
			fail("no server at LID %u replied in %d s", lid, PATIENCE_SECONDS);
		say(&client, FIRST_QPN, LAST_QPN);
		server_qpn = hear(&client, REPLY, 0.5, &reply);
	}
	connect_to(rc, out, &reply);

	/* The format lets a client go on with no DONE. This fabric loses nothing, so one must come. */
	out->kind = READY;
	out->length = 0;
	for (int readies = 1;; readies++) {
		say(&client, server_qpn, server_qpn);
		if (hear(&client, DONE, readies < READIES ? 0.05 : PATIENCE_SECONDS, &done))
			break;
		if (readies == READIES)
			fail("the server never said that it was done");
	}
	memcpy(theirs, reply.data, be16toh(reply.length));
	return be16toh(reply.length);
}
