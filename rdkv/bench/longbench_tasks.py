"""LongBench's tasks by kind."""

FEW_SHOT = ("trec", "triviaqa", "samsum", "lsht")  # only their first line is scored
CODE = ("lcc", "repobench-p")
CHINESE = ("multifieldqa_zh", "dureader", "vcsum", "lsht", "passage_retrieval_zh")
CATEGORIES = {
    "single-document QA": ("narrativeqa", "qasper", "multifieldqa_en", "multifieldqa_zh"),
    "multi-document QA": ("hotpotqa", "2wikimqa", "musique", "dureader"),
    "summaries": ("gov_report", "qmsum", "multi_news", "vcsum"),
    "few-shot": FEW_SHOT,
    "synthetic": ("passage_count", "passage_retrieval_en", "passage_retrieval_zh"),
    "code": CODE,
}
TASKS = [task for tasks in CATEGORIES.values() for task in tasks]
