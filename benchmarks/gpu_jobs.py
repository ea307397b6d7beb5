"""The parts of `gpu_check` that run a job which times itself, and save what it reports."""


def doctor(run):
    from tailrace.jobs.doctor import job

    report = job.doctor(device=run.device, folder=run.folder, d_model=run.size(None, 64))
    run.save(doctor=report)
    for row in report["results"]:
        if row["check"]:
            print(f"  {row['what']}: check {row['check']}")
        if row["rate"]:
            run.figure(row["what"], row["rate"], row["unit"])
        if row["times_pytorch"]:
            run.figure(f"{row['what']}, against plain PyTorch", row["times_pytorch"], "×")
    print(*report["notes"], sep="\n")
    assert report["ok"], "a check failed"


def query(run):
    from tailrace.jobs.papers.mechelk.bench import bench_query

    toy = {"latents": 128, "queries": 2, "batch": 2, "prompt_tokens": 4, "answer_tokens": 2}
    work = run.size({"latents": 65_536}, toy)
    report = bench_query(run.checkpoint(), device=run.device, k=20, **work)
    run.save(bench_query=report)
    for stage in report["latency"]:
        target = 25 if stage["stage"] == "query" else None
        run.figure(f"{stage['stage']}, median", stage["median_ms"], "ms", at_most=target)
    for other in report["beside"]:
        run.figure(other["what"], other["ms"], "ms")
    run.figure("in batches", report["queries_per_second"], "queries/s")
    print(*report["notes"], sep="\n")
