"""Right and wrong answers by ability and difficulty: two crossed groups, one summing to zero."""

import numpyro
import numpyro.distributions as dist


def model(student, question, num_students, num_questions, correct=None):
    spread = numpyro.sample("spread", dist.HalfNormal(2))
    with numpyro.plate("students", num_students):
        ability = spread * numpyro.sample("z", dist.Normal(0, 1))
    difficulty = numpyro.sample("difficulty", dist.ZeroSumNormal(1.5, (num_questions,)))
    logits = ability[student] - difficulty[question]
    numpyro.sample("obs", dist.Bernoulli(logits=logits), obs=correct)
