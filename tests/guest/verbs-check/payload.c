/* Seeded payloads, and their comparison. */
#include <string.h>

#include "check.h"

/* SplitMix64. */
uint64_t next_random(uint64_t *state)
{
	uint64_t z = *state += 0x9e3779b97f4a7c15;

	z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
	z = (z ^ z >> 27) * 0x94d049bb133111eb;
	return z ^ z >> 31;
}

void generate(uint8_t *to, uint32_t length, uint64_t seed)
{
	for (uint32_t at = 0; at < length; at += 8) {
		uint64_t word = htole64(next_random(&seed));

		memcpy(to + at, &word, length - at < 8 ? length - at : 8);
	}
}

void fill(struct region *region, uint32_t offset, uint32_t length, uint64_t seed)
{
	generate(region->expected + offset, length, seed);
	memcpy(region->bytes + offset, region->expected + offset, length);
}

void compare(struct end *end, const struct region *region, const char *what, uint32_t length)
{
	if (memcmp(region->bytes, region->expected, region->mr->length)) {
		size_t at = 0;

		while (at + 1 < region->mr->length && region->bytes[at] == region->expected[at])
			at++;
		fail("mismatch after %s of %u bytes: byte %#zx is %02x, not %02x", what, length, at,
		     region->bytes[at], region->expected[at]);
	}
	end->checked_operations++;
	end->checked_bytes += length;
}
