"""Writes a random genome to `data`, and reads with a few mutations for each sample that is named."""

import random
import sys
from pathlib import Path

LENGTH, READS, READ_LENGTH = 5000, 1500, 100
MUTATIONS = range(500, LENGTH, 500)  # Their positions, from 1.

genome = random.Random("genome").choices("ACGT", k=LENGTH)
Path("data/samples").mkdir(parents=True, exist_ok=True)
Path("data/genome.fa").write_text(f">chr1\n{''.join(genome)}\n")
Path("data/mutations.txt").write_text("".join(f"{position}\n" for position in MUTATIONS))

for position in MUTATIONS:
    genome[position - 1] = "C" if genome[position - 1] == "A" else "A"
for sample in sys.argv[1:]:
    draw = random.Random(sample)
    with open(f"data/samples/{sample}.fastq", "w") as file:
        for number in range(READS):
            start = draw.randrange(LENGTH - READ_LENGTH)
            bases = "".join(genome[start : start + READ_LENGTH])
            file.write(f"@{sample}{number}\n{bases}\n+\n{'I' * READ_LENGTH}\n")
