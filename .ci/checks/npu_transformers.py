"""Under `netkiln compat`: SmolLM2 generates the CPU's text, and `Trainer` fine-tunes MiniLM and resumes."""

import copy
import sys

import torch
import torch_npu  # noqa: F401
import transformers

DECODER, ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
WORDS = {1: ["wonderful", "great", "lovely", "superb"], 0: ["terrible", "awful", "dull", "dreadful"]}


def generate():
    tokenizer = transformers.AutoTokenizer.from_pretrained(DECODER, padding_side="left")
    on_cpu = transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.float32)
    prompts = tokenizer(["The sky is blue because", "One, two,"], return_tensors="pt", padding=True)
    options = {"max_new_tokens": 16, "do_sample": False}
    expected = on_cpu.generate(**prompts, **options)
    found = copy.deepcopy(on_cpu).npu().generate(**prompts.to("npu"), **options)
    assert found.device.type == "npu" and torch.equal(found.cpu(), expected), tokenizer.batch_decode(found)


def fine_tune(folder, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    examples = [
        {**tokenizer(f"the {thing} was {word}"), "labels": label}
        for label, words in WORDS.items()
        for word in words
        for thing in ("film", "evening meal")
    ]
    arguments = transformers.TrainingArguments(
        folder, max_steps=12, per_device_train_batch_size=8, learning_rate=3e-4, save_steps=8, **options
    )

    def trainer():
        transformers.set_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER)
        return transformers.Trainer(model, arguments, train_dataset=examples, processing_class=tokenizer)

    whole, resumed = trainer(), trainer()
    before = whole.evaluate(examples)["eval_loss"]
    whole.train()
    after = whole.evaluate(examples)["eval_loss"]
    assert whole.model.device.type == "npu" and after < 0.8 * before, (whole.model.device, before, after)
    resumed.train(f"{folder}/checkpoint-8")
    assert abs(resumed.evaluate(examples)["eval_loss"] - after) < 0.05 * after
    print(options, "the loss fell from", before, "to", after)


if __name__ == "__main__":
    generate()
    fine_tune(f"{sys.argv[1]}/plain")
    fine_tune(f"{sys.argv[1]}/autocast", bf16=True)
