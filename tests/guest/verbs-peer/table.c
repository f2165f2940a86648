/* A client of os-hermit/examples/table.rs, which checks the primes against its own. */
#include <stdio.h>
#include <string.h>

#include "peer.h"

enum { MOST_ROWS = 1 << 16 };

struct __attribute__((packed)) offer {
	struct remote place;
	__be32 rows;
};

static uint32_t prime_after(uint32_t number)
{
	for (uint32_t candidate = number + 1;; candidate++) {
		uint32_t divisor = 2;

		while (divisor * divisor <= candidate && candidate % divisor)
			divisor++;
		if (divisor * divisor > candidate)
			return candidate;
	}
}

void table(struct ibv_pd *pd, uint16_t lid)
{
	struct queues rc = queues_open(pd, IBV_QPT_RC, 0, MOST_ROWS * sizeof(__be32));
	__be32 *copy = (__be32 *)rc.memory;
	uint8_t data[MAX_DATA];
	struct offer offer;

	if (exchange(&rc, lid, "", 0, data) != sizeof offer)
		fail("the server offers no table");
	memcpy(&offer, data, sizeof offer);
	const uint32_t rows = be32toh(offer.rows);
	uint32_t reads = 0, prime = 1;

	if (rows < 1 || rows > MOST_ROWS)
		fail("the table has %u rows", rows);
	/* One row, then two, then four, and so on. */
	for (uint32_t row = 0; row < rows; row = 2 * row + 1, reads++) {
		uint32_t count = row + 1 < rows - row ? row + 1 : rows - row;
		struct ibv_send_wr wr = {
			.opcode = IBV_WR_RDMA_READ,
			.wr.rdma = { be64toh(offer.place.address) + row * sizeof *copy,
				     be32toh(offer.place.rkey) },
		};

		post_send(&rc, wr, copy + row, count * sizeof *copy);
		await(rc.qp->send_cq);
	}
	for (uint32_t row = 0; row < rows; row++)
		if (be32toh(copy[row]) != (prime = prime_after(prime)))
			fail("mismatch in row %u: %u, not %u", row, be32toh(copy[row]), prime);
	printf("summary: checked %u rows from %u reads\n", rows, reads);
}
