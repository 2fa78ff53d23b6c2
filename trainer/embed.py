"""Embed the first image of each sample of a data set, into a folder of Parquet files."""

from infra import cli


def main(argv: list[str]) -> None:
    parser = cli.Parser("trainer.embed", __doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model folder, or anything that model.init takes")
    add("dataset", metavar="DATASET", help="a folder that pipeline.shard wrote")
    add("out", metavar="OUT", help="a new folder for the embeddings; the same command carries on in it")
    add("--split", default="all", help="train, val, test or all")
    add("--batch_size", type=int, help="images that a worker encodes at once; unset: what suits the device")
    add("--precision", default="auto", choices=["auto", "fp32", "bf16", "fp16"], help="auto is fp32 on a CPU")
    add("--local", action="store_true", help="run in this process, without Ray")
    add("--workers", type=int, help="copies of the model; unset: one for each GPU, or else for every 4 CPUs")
    add("--cpus_per_worker", type=float, help="unset: an even share of a node, at most 12")
    add("--gpus_per_worker", type=float, help="unset: 1 if there are GPUs")
    add("--wait", type=float, help="seconds to wait for a cluster to grow; unset: 0, unless it autoscales")
    add("--trust_code", action="store_true", help="import the module:Class towers that the model names")
    args = parser.parse_args(argv)

    from trainer.inference.embeddings import embed

    embed(**args.as_dict())


if __name__ == "__main__":
    cli.run(main)
