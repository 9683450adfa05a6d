"""Calls variants from short reads: the workflow of Snakemake's tutorial."""

from pathlib import Path

from ensue import glob, out, out_dir, param, sh, task

genome = Path("data/genome.fa")
index = sh("bwa index -p {index}/genome {genome}", genome=genome, index=out_dir("build/index"))

bams, indexes = [], []
for reads in glob("data/samples/*.fastq"):
    sample = reads.stem
    mapped = sh(
        "bwa mem -R {group} -t {cpus} {index}/genome {reads} | samtools view -b - > {bam}",
        group=rf"@RG\tID:{sample}\tSM:{sample}",
        index=index,
        reads=reads,
        bam=out(f"build/mapped/{sample}.bam", temporary=True),
    ).options(cpus=8)
    bam = sh("samtools sort -O bam {mapped} > {bam}", mapped=mapped, bam=out(f"build/sorted/{sample}.bam"))
    bams.append(bam)
    indexes.append(sh("samtools index {bam}", bam=bam, bai=out(f"build/sorted/{sample}.bam.bai")))

calls = sh(
    "bcftools mpileup -f {genome} {bams} | bcftools call -mv -P {rate} - > {vcf}",
    genome=genome,
    bams=bams,
    indexes=indexes,
    rate=param("prior_mutation_rate", 0.001),
    vcf=out("build/calls.vcf"),
)


@task
def qualities(vcf: Path) -> list[float]:
    """The quality of each variant."""
    return [float(line.split("\t")[5]) for line in vcf.read_text().splitlines() if not line.startswith("#")]


@task
def plot(values: list[float], to: Path) -> None:
    """Draws a histogram."""
    import matplotlib.pyplot as plt

    plt.hist(values)
    plt.savefig(to)


plot(qualities(calls), out("build/quals.svg"))
